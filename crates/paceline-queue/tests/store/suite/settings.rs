//! What a store keeps beside its messages.

use paceline_core::time::Wall;

use crate::Backend;
use crate::fixture::Fixture;

pub async fn a_setting_is_swapped_only_from_its_current_value_and_outlasts_a_restart(fixture: Fixture<impl Backend>) {
    assert!(fixture.store.swap_setting("paused", None, Some("all".into())).await.unwrap());
    let is_swapped = fixture.store.swap_setting("paused", None, Some("none".into())).await.unwrap();
    assert!(!is_swapped, "another operator came first");
    let fixture = fixture.restart().await;
    assert_eq!(fixture.store.settings(&["paused", "absent"]).await.unwrap(), [("paused".into(), "all".into())].into());
}

pub async fn a_senders_business_outlasts_a_restart(fixture: Fixture<impl Backend>) {
    fixture.store.set_business(1, "old".into()).await.unwrap();
    fixture.store.set_business(2, "other".into()).await.unwrap();
    fixture.advance(10);
    fixture.store.set_business(1, "new".into()).await.unwrap();
    let fixture = fixture.restart().await;
    assert_eq!(fixture.store.businesses(fixture.after(0)).await.unwrap(), [(1, "new".into())]);
    assert_eq!(fixture.store.businesses(Wall(0)).await.unwrap().len(), 2);
}
