//! The dashboard: one static page, and one call that returns all the data that the page shows.
//!
//! The page holds no data, so it can be served without the admin token, and then ask the operator for the token.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use axum::Json;
use axum::extract::State;
use axum::response::{Html, IntoResponse};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::header::CONTENT_SECURITY_POLICY;
use paceline_core::policy::Side;
use paceline_queue::api::{SenderBacklog, StateCounts};
use serde::Serialize;
use sha2::{Digest, Sha256};
use utoipa::ToSchema;

use super::error::JsonResult;
use super::queue;
use super::usage::{PauseReport, key_values};
use crate::metrics::{Sample, TightKey};
use crate::node::Node;

const SCRIPT: &str = include_str!("page.js");
const STYLE: &str = include_str!("page.css");
/// The most rows in each of the page's tables.
const ROWS: usize = 10;

static HTML: LazyLock<String> = LazyLock::new(|| {
    include_str!("page.html")
        .replace("<style></style>", &format!("<style>{STYLE}</style>"))
        .replace("<script></script>", &format!("<script type=\"module\">{SCRIPT}</script>"))
});

/// A content security policy that lets the page run its own script and style, and load nothing else.
static SECURITY_POLICY: LazyLock<String> = LazyLock::new(|| {
    let script = STANDARD.encode(Sha256::digest(SCRIPT));
    let style = STANDARD.encode(Sha256::digest(STYLE));
    format!(
        "default-src 'none'; script-src 'sha256-{script}'; style-src 'sha256-{style}'; connect-src 'self'; \
         img-src data:; form-action 'none'; frame-ancestors 'none'"
    )
});

/// All that the dashboard shows.
#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct Overview {
    /// `enforcing` under `serve`, and `pacing` under `pace`.
    role: &'static str,
    /// Whether the gateway runs in shadow mode.
    shadow: bool,
    /// The main listener's URL.
    url: String,
    /// The names of the policy's keys.
    keys: Vec<String>,
    /// The requests in each of the last 180 seconds.
    history: Vec<Sample>,
    /// The requests since the start.
    total: Sample,
    /// How many requests are waiting for their turn.
    waiting: usize,
    /// How many paced requests are at the upstream.
    in_flight: u64,
    /// The counters that are closest to a limit.
    tightest: Vec<TightCounter>,
    /// The longest pauses.
    pauses: Vec<PauseReport>,
    queue: StateCounts,
    /// The largest backlogs.
    senders: Vec<SenderBacklog>,
}

/// A counter that was close to a limit when a request last used it.
#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct TightCounter {
    quota: String,
    keys: BTreeMap<String, String>,
    /// The limit in words, unless a shadow quota refused the request.
    limit: Option<String>,
    /// The percentage of the limit that was used.
    used: u8,
    refusals: u64,
    shadow: bool,
    seconds_ago: u64,
}

pub(super) fn page() -> impl IntoResponse {
    ([(CONTENT_SECURITY_POLICY, SECURITY_POLICY.as_str())], Html(HTML.as_str()))
}

/// Returns what the dashboard shows. Its shape changes with the dashboard.
#[utoipa::path(get, path = "/api/overview", responses((status = OK, description = "The overview.", body = Overview)))]
pub(super) async fn overview(State(node): State<Arc<Node>>) -> JsonResult<Overview> {
    let counts = node.queue.store.counts().await?;
    let backlogs = queue::largest_backlogs(&node, ROWS).await?;
    let policy = node.policy.load();
    let now = node.engine.now().mono;
    let describe = |TightKey { limit_set, key, limit, used, refusals, at }: &TightKey| TightCounter {
        quota: limit_set.name.to_string(),
        keys: key_values(&policy, limit_set.id, key),
        limit: limit.map(|index| limit_set.limits[index].to_string()),
        used: *used,
        refusals: *refusals,
        shadow: limit_set.shadow,
        seconds_ago: (now - *at).0 / 1_000_000,
    };
    let mut pauses = node.engine.turns.paused();
    pauses.sort_unstable_by_key(|paused| Reverse(paused.time_left));
    let load = node.engine.turns.with(|scheduler, _| scheduler.load());
    let history = node.history.lock();
    Ok(Json(Overview {
        role: if policy.side == Side::Owner { "enforcing" } else { "pacing" },
        shadow: node.mode.shadow,
        url: node.url.clone(),
        keys: policy.keys.iter().map(|key| key.name.clone()).collect(),
        history: history.samples.iter().copied().collect(),
        total: history.total,
        waiting: load.waiting,
        in_flight: load.in_flight,
        tightest: node.metrics.tightest(now).iter().take(ROWS).map(describe).collect(),
        pauses: pauses.iter().take(ROWS).map(|paused| PauseReport::new(&policy, paused)).collect(),
        queue: counts.by_state.into(),
        senders: backlogs.senders,
    }))
}
