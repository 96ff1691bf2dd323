//! What each format version stored opens whole. `stored/make` wrote it.

use std::path::PathBuf;

use reqwest::Method;

use crate::harness::*;

const STORED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stored");

fn versions() -> Vec<PathBuf> {
    let entries = std::fs::read_dir(STORED).unwrap().map(|entry| entry.unwrap().path());
    Some(entries.filter(|path| path.is_dir()).collect::<Vec<_>>()).filter(|all| !all.is_empty()).unwrap()
}

fn setup(upstream: &Upstream) -> Setup {
    Setup::new("serve", include_str!("../stored/policy.toml"), &upstream.url).env("PACELINE_SECRET", SECRET)
}

fn copy(from: PathBuf, to: PathBuf) {
    std::fs::create_dir(&to).unwrap();
    for entry in std::fs::read_dir(from).unwrap().map(Result::unwrap) {
        match entry.path() {
            folder if folder.is_dir() => copy(folder, to.join(entry.file_name())),
            file => drop(std::fs::copy(file, to.join(entry.file_name())).unwrap()),
        }
    }
}

async fn assert_the_queue_is_whole(gateway: &Paceline, upstream: &Upstream) {
    assert_eq!([gateway.external_ids("sent").await, gateway.external_ids("waiting").await], [["sent"], ["waiting"]]);
    let body = r#"{"from":"+15550100001","to":"+15550200001","type":"text","externalId":"sent"}"#;
    let repeat = gateway.request_as("stored", Method::POST, QUEUED).header("idempotency-key", "sent").body(body);
    assert_eq!(Reply::to(repeat).await.status, 200);
    assert!(upstream.seen().is_empty(), "it is paused, and the key is known to be good");

    gateway.queue(&["resume"]).await;
    gateway.drained().await;
    assert_eq!((upstream.external_ids(), upstream.posts()[0].header("x-api-key")), (vec!["waiting".into()], "stored"));
}

#[tokio::test]
async fn a_state_folder_opens() {
    for version in versions() {
        let upstream = Upstream::start().await;
        let setup = setup(&upstream);
        copy(version.join("state"), setup.path("state"));
        let gateway = setup.start().await;
        for spent in ["/v2/balance", "/me"] {
            assert_eq!(Reply::to(gateway.request_as("stored", Method::GET, spent)).await.status, 429, "{spent}");
        }
        assert_eq!(
            gateway.admin_get(&format!("/api/usage/sender/{SENDER}")).await.json()["plan"]["name"],
            "high_throughput"
        );
        assert_the_queue_is_whole(&gateway, &upstream).await;
    }
}

#[tokio::test]
async fn a_database_opens() {
    for version in versions() {
        let (stores, upstream) = (Stores::start(), Upstream::start().await);
        stores.postgres.sql(&std::fs::read_to_string(version.join("postgres.sql")).unwrap());
        assert_the_queue_is_whole(&stores.share(setup(&upstream)).start().await, &upstream).await;
    }
}

#[tokio::test]
async fn a_campaigns_ledger_opens() {
    for version in versions() {
        let (upstream, folder) = (Upstream::start().await, tempfile::tempdir().unwrap());
        copy(version.join("send"), folder.path().join("state"));
        let mut send = command(folder.path());
        send.args([
            "send",
            &project_file("examples/customers.csv"),
            "--template",
            &project_file("examples/shipped.json"),
        ]);
        send.args([
            "--preset=ycloud",
            "--route",
            &format!("POST {QUEUED}"),
            "--state=state",
            "--upstream",
            &upstream.url,
        ]);
        let (code, said) = run(send.envs([("PACELINE_API_KEY", "stored"), ("PACELINE_SECRET", SECRET)])).await;
        assert!(code == 0 && said.contains("3 of 3 rows are sent") && upstream.posts().is_empty(), "{said}");
    }
}
