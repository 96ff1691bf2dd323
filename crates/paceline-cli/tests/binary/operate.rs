//! What an operator does to a running gateway: reloads, plans, usage, metrics and logs.

use std::process::Stdio;

use reqwest::Method;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio::process::Command;
use tokio::task::JoinSet;

use crate::harness::*;

async fn admin(gateway: &Paceline, method: Method, path: &str, body: &Value) -> Reply {
    Reply::to(gateway.client.request(method, format!("{}{path}", gateway.admin)).body(body.to_string())).await
}

async fn reload(gateway: &Paceline, policy: &str) -> Reply {
    gateway.setup.write("policy.toml", policy);
    admin(gateway, Method::POST, "/api/reload", &json!({})).await
}

/// Sends one direct message from `sender`, and returns the limit that the reply advertises.
async fn limit_of(gateway: &Paceline, sender: &str) -> String {
    let mut body = message(0);
    body["from"] = sender.into();
    gateway.post(DIRECT, &body).await.header("ratelimit-limit").into()
}

#[tokio::test]
async fn reloads_under_load_drop_no_request_and_a_spent_quota_stays_spent() {
    let upstream = Upstream::start().await;
    let policy = |round| {
        format!(
            "{}routes.'/paced'.pace = ['slow']\nquotas.slow = {{ per = [], limits = [{{ rate = '{}/s' }}] }}",
            hourly(1),
            100 + round
        )
    };
    let gateway = Paceline::serve(&policy(0), &upstream.url).await;
    assert_eq!(gateway.get("/").await.status, 200);
    let waiters: JoinSet<_> = (0..150).map(|_| gateway.get("/paced")).collect();
    for round in 0..20 {
        assert_eq!(reload(&gateway, &policy(round)).await.json(), json!({ "warnings": [] }), "round {round}");
        assert_eq!(gateway.get("/").await.status, 429, "round {round}");
    }
    for reply in waiters.join_all().await {
        assert_eq!(reply.status, 200, "{reply:?}");
    }
}

/// A gateway whose quota of one an hour is spent.
async fn with_a_spent_quota(upstream: &Upstream) -> Paceline {
    let gateway = Paceline::serve(&hourly(1), &upstream.url).await;
    assert_eq!(gateway.get("/").await.status, 200);
    gateway
}

#[tokio::test]
async fn a_bad_reload_is_refused_and_the_old_policy_holds_until_a_good_one() {
    let gateway = with_a_spent_quota(&Upstream::start().await).await;
    for (bad, expected) in [("[quotas.api]\nlimitz = 1", "policy.toml:2"), ("", "no routes")] {
        let refusal = reload(&gateway, bad).await;
        assert_eq!(refusal.status, 422, "{refusal:?}");
        assert_contains!(refusal.text, expected);
        assert_eq!(gateway.get("/").await.status, 429, "after the policy {bad:?}");
    }
    assert_contains!(gateway.admin_get("/metrics").await.text, "paceline_policy_reload_failed 1");
    assert_eq!(reload(&gateway, &hourly(2)).await.status, 200);
    assert_eq!(gateway.get("/").await.status, 200);
}

#[tokio::test]
async fn a_reload_that_changes_a_limits_period_warns_that_it_starts_afresh() {
    let gateway = with_a_spent_quota(&Upstream::start().await).await;
    assert_contains!(reload(&gateway, &hourly(1).replace("/h", "/min")).await.text, "starts afresh");
    assert_eq!(gateway.get("/").await.status, 200);
}

#[tokio::test]
async fn sighup_reloads_the_policy() {
    let gateway = Paceline::serve(&hourly(1), "sandbox").await;
    gateway.setup.write("policy.toml", hourly(2));
    gateway.signal("HUP");
    until("it has reloaded", async || gateway.get("/").await.header("ratelimit-limit") == "2").await;
}

#[tokio::test]
async fn watch_follows_a_swapped_link_as_kubernetes_updates_a_config_map() {
    let setup = Setup::new("serve", "", "sandbox").arg("--watch");
    let publish = |quantity: u32| {
        std::fs::create_dir(setup.path(&quantity.to_string())).unwrap();
        setup.write(&format!("{quantity}/policy.toml"), hourly(quantity));
        std::os::unix::fs::symlink(quantity.to_string(), setup.path("next")).unwrap();
        std::fs::rename(setup.path("next"), setup.path("..data")).unwrap();
    };
    publish(3);
    std::fs::remove_file(setup.path("policy.toml")).unwrap();
    std::os::unix::fs::symlink("..data/policy.toml", setup.path("policy.toml")).unwrap();
    let gateway = setup.start().await;
    publish(4);
    until("it has reloaded", async || gateway.get("/").await.header("ratelimit-limit") == "4").await;
}

async fn assign_plan(gateway: &Paceline, subject: &str, plan: &str) -> Reply {
    admin(gateway, Method::PUT, &format!("/api/plans/{subject}"), &json!({ "plan": plan })).await
}

#[tokio::test]
async fn a_wrong_plan_assignment_is_refused_with_its_cause() {
    let gateway = Paceline::serve(PRESET, "sandbox").await;
    for (path, plan, status, named) in [
        ("sender/1", "gold", 422, "gold"),
        ("colour/1", "coexistence", 404, "colour"),
        ("recipient/1", "coexistence", 422, "recipient"),
    ] {
        let refusal = assign_plan(&gateway, path, plan).await;
        assert_eq!(refusal.status, status, "{refusal:?}");
        assert_contains!(refusal.text, named, "{refusal:?}");
    }
}

#[tokio::test]
async fn a_credential_given_as_an_accounts_name_is_not_echoed() {
    let gateway = Paceline::serve(PRESET, "sandbox").await;
    assert_lacks!(assign_plan(&gateway, &format!("account/{KEY}"), "coexistence").await.text, KEY);
}

#[tokio::test]
async fn plans_come_from_the_api_and_from_the_upstream_and_outlast_a_restart() {
    let mut gateway = Paceline::serve(PRESET, "sandbox").await;
    let [first, second, third] = ["+15550100001", "+15550100002", "+15550100003"];
    assert_eq!(assign_plan(&gateway, "sender/15550100001", "coexistence").await.status, 200);
    for sender in [first, second] {
        gateway.post(&format!("/sandbox/upgrade/{sender}"), &json!({})).await;
    }
    assert_eq!(gateway.post(DIRECT, &message(0)).await.header("paceline-plan"), "");
    assert_eq!(limit_of(&gateway, second).await, "80");

    gateway.restart("TERM").await;
    assert_eq!(limit_of(&gateway, first).await, "20");
    assert_eq!(limit_of(&gateway, second).await, "1000");
    assert_eq!(limit_of(&gateway, third).await, "80");
    admin(&gateway, Method::DELETE, "/api/plans/sender/15550100001", &json!({})).await;
    assert_eq!(limit_of(&gateway, first).await, "1000");
}

#[tokio::test]
async fn usage_is_shown_at_no_charge_and_a_reset_lasts() {
    let upstream = Upstream::start().await;
    upstream.answers([Answer::ok().header("retry-after", "900")]);
    let direct = "quotas.whatsapp_direct = { per = ['account', 'sender'], limits = [{ rate = '9/h', algorithm = 'sliding_window' }] }";
    let mut gateway = Paceline::serve(&format!("{PRESET}{direct}"), &upstream.url).await;
    gateway.post(DIRECT, &message(0)).await;
    for restarts in 0..2 {
        let usage = gateway.admin_get("/api/usage/sender/15550100001").await.json();
        assert_eq!(usage["counters"][0]["limits"][0]["remaining"], 8, "after {restarts} restarts");
        assert_eq!(usage["pauses"][0]["quota"], "whatsapp_number", "after {restarts} restarts");
        gateway.restart("TERM").await;
    }
    admin(&gateway, Method::DELETE, "/api/usage/sender/15550100001", &json!({})).await;
    gateway.restart("TERM").await;
    let reply = gateway.post(DIRECT, &message(0)).await;
    assert_eq!(reply.status, 200);
    assert_eq!(reply.header("ratelimit-remaining"), "8");
}

#[tokio::test]
async fn the_lookup_is_asked_once_and_its_last_answer_stands_in_an_outage() {
    let service = Upstream::start().await;
    service.script(|seen| match seen.header("x-api-key") {
        "bad" => Answer::status(403),
        _ => Answer::json(200, &json!({ "account": "acme", "plan": "big" })).after_millis(200),
    });
    let policy = format!("{}auth.lookup = '{}/whoami'\nplans.big.api = [{{ rate = '50/h' }}]", hourly(5), service.url);
    let gateway = Paceline::serve(&policy, "sandbox").await;
    let with = async |key| Reply::to(gateway.request_as(key, Method::GET, "/v2/balance")).await;
    (0..20).map(|_| gateway.get("/v2/balance")).collect::<JoinSet<_>>().join_all().await;
    assert_eq!(with("second").await.header("ratelimit-remaining"), "29");
    assert_eq!(with("bad").await.status, 401);
    assert_eq!(with("bad").await.status, 401);
    assert_eq!(service.paths(), ["/whoami"; 3]);

    service.script(|_| Answer::status(500));
    assert_eq!(with(KEY).await.status, 200);
    assert_eq!(with("new").await.status, 503);
    until("the refusal is asked about again", async || with("bad").await.status == 401 && service.seen().len() > 4)
        .await;
}

#[tokio::test]
async fn no_spelling_of_pacelines_own_paths_is_forwarded() {
    let upstream = Upstream::start().await;
    let gateway = Paceline::serve(&hourly(9), &upstream.url).await;
    for path in ["/_paceline", "/_PACELINE/x", "//_paceline/x", "/%5Fpaceline/x"] {
        assert_eq!(gateway.get(path).await.status, 404, "{path}");
    }
    assert_eq!(gateway.get("/_pacelines").await.status, 200);
    assert_eq!(upstream.seen().len(), 1);
}

/// A gateway with a JSON access log that has admitted a message from each of 400 senders, one with a hostile name.
async fn after_400_senders() -> Paceline {
    let gateway = Setup::new("serve", PRESET, "sandbox").arg("--log-format=json").arg("--access-log").start().await;
    limit_of(&gateway, "<b>a\"\n\\").await;
    for number in 1..400 {
        limit_of(&gateway, &format!("+1555030{number:04}")).await;
    }
    gateway
}

#[tokio::test]
async fn metrics_are_bounded_private_and_valid() {
    let text = after_400_senders().await.admin_get("/metrics").await.text;
    assert!(text.lines().count() < 2_500, "the metrics have {} lines", text.lines().count());
    assert_lacks!(text, "1555030");
    assert_lacks!(text, KEY);
    assert_contains!(text, format!(r#"paceline_requests_total{{route="POST {DIRECT}",outcome="admitted"}} 400"#));
    assert_contains!(text, r#"paceline_sender_requests_total{sender="other",outcome="admitted"} 300"#);
    let mut promtool = spawn(Command::new("promtool").args(["check", "metrics"]).stdin(Stdio::piped()));
    promtool.stdin.take().unwrap().write_all(text.as_bytes()).await.unwrap();
    assert!(promtool.wait().await.unwrap().success(), "promtool refuses these metrics:\n{text}");
}

#[tokio::test]
async fn the_alerts_are_valid_and_name_only_metrics_that_exist() {
    let rules = project_file("deploy/alerts.yml");
    assert_exits(Command::new("promtool").args(["check", "rules", &rules]), 0, "SUCCESS").await;

    let metrics = after_400_senders().await.admin_get("/metrics").await.text;
    let rules = std::fs::read_to_string(rules).unwrap();
    let words = rules.split(|c: char| !c.is_alphanumeric() && c != '_');
    let names: Vec<&str> = words.filter(|word| word.starts_with("paceline_")).collect();
    assert!(!names.is_empty(), "the alerts name no metric");
    for name in names {
        assert_contains!(metrics, format!("# TYPE {name} "));
    }
}

#[tokio::test]
async fn the_access_log_has_a_json_line_for_each_request_and_no_phone_number() {
    let mut gateway = after_400_senders().await;
    let admitted =
        |log: &str| log.lines().filter(|line| serde_json::from_str::<Value>(line).unwrap()["status"] == 200).count();
    gateway.signal("TERM");
    gateway.exit_code().await;
    let log = gateway.setup.log();
    assert_eq!(admitted(&log), 400);
    assert_lacks!(log, "1555030");
}

#[tokio::test]
async fn trace_context_is_passed_on_through_the_queue_and_logged() {
    let upstream = Upstream::start().await;
    let gateway = Setup::new("serve", PRESET, &upstream.url).arg("--access-log").start().await;
    let parent = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
    Reply::to(gateway.request(Method::POST, QUEUED).header("traceparent", parent).body(message(0).to_string())).await;
    gateway.drained().await;
    assert_eq!(upstream.posts()[0].header("traceparent"), parent);
    assert_contains!(gateway.setup.log(), parent);
}
