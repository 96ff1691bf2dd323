//! The dashboard: one page with nothing in it but code, and one call for all that it shows.

use std::sync::{Arc, LazyLock};

use axum::Json;
use axum::extract::State;
use axum::response::{Html, IntoResponse};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::header::CONTENT_SECURITY_POLICY;
use paceline_core::policy::Side;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::{Answer, queue, usage};
use crate::metrics::Tight;
use crate::node::Node;

const SCRIPT: &str = include_str!("page.js");
const STYLE: &str = include_str!("page.css");
const ROWS: usize = 10;

/// The page, and a content security policy that lets nothing else run or load.
static PAGE: LazyLock<(String, String)> = LazyLock::new(|| {
    let html = include_str!("page.html").replace("<style></style>", &format!("<style>{STYLE}</style>"));
    let [script, style] = [SCRIPT, STYLE].map(|text| STANDARD.encode(Sha256::digest(text)));
    (
        html.replace("<script></script>", &format!("<script type=\"module\">{SCRIPT}</script>")),
        format!(
            "default-src 'none'; script-src 'sha256-{script}'; style-src 'sha256-{style}'; connect-src 'self'; img-src data:; form-action 'none'; frame-ancestors 'none'"
        ),
    )
});

pub(super) fn page() -> impl IntoResponse {
    ([(CONTENT_SECURITY_POLICY, PAGE.1.as_str())], Html(PAGE.0.as_str()))
}

pub(super) async fn overview(node: State<Arc<Node>>) -> Answer {
    let (counts, Json(senders)) = (queue::counts(node.clone()).await?.0, queue::senders_up_to(&node, ROWS).await?);
    let (policy, now) = (node.policy.load(), node.engine.now().mono);
    let tight = |Tight { limit_set, key, limit, used, refusals, at }: &Tight| {
        let limit = limit.map(|index| limit_set.limits[index].to_string());
        let keys = usage::keys_of(&policy, limit_set.id, key);
        json!({ "quota": limit_set.name, "keys": keys, "limit": limit, "used": used, "refusals": refusals, "shadow": limit_set.shadow, "secondsAgo": (now - *at).0 / 1_000_000 })
    };
    let (mut pauses, (waiting, in_flight, _)) =
        (node.engine.turns.paused(|_, _| false), node.engine.turns.with(|scheduler, _| scheduler.load()));
    pauses.sort_unstable_by_key(|(_, _, left)| std::cmp::Reverse(*left));
    let history = node.history.lock();
    Ok(Json(json!({
        "role": if policy.side == Side::Owner { "enforcing" } else { "pacing" },
        "shadow": node.mode.shadow,
        "url": node.url,
        "keys": policy.keys.iter().map(|key| key.name.as_str()).collect::<Value>(),
        "history": history.samples,
        "total": history.total,
        "waiting": waiting,
        "inFlight": in_flight,
        "tightest": node.metrics.tightest(now).iter().take(ROWS).map(tight).collect::<Value>(),
        "pauses": pauses.iter().take(ROWS).map(|paused| usage::pause(&policy, paused)).collect::<Value>(),
        "queue": counts,
        "senders": senders["senders"],
    })))
}
