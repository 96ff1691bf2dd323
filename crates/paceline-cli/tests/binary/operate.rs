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
        assert_eq!(
            (reload(&gateway, &policy(round)).await.json(), gateway.get("/").await.status),
            (json!({ "warnings": [] }), 429)
        );
    }
    assert!(waiters.join_all().await.iter().all(|reply| reply.status == 200));

    for (bad, expected) in [("[quotas.api]\nlimitz = 1", "policy.toml:2"), ("", "no routes")] {
        let refusal = reload(&gateway, bad).await;
        assert!(
            refusal.status == 422 && refusal.text.contains(expected) && gateway.get("/").await.status == 429,
            "{refusal:?}"
        );
    }
    assert!(gateway.admin_get("/metrics").await.text.contains("paceline_policy_reload_failed 1"));
    assert!(reload(&gateway, &hourly(1).replace("/h", "/min")).await.text.contains("starts afresh"));
    assert_eq!(gateway.get("/").await.status, 200);
}

#[tokio::test]
async fn sighup_reloads_and_watch_follows_a_swapped_link() {
    let gateway = Paceline::serve(&hourly(1), "sandbox").await;
    gateway.setup.write("policy.toml", hourly(2));
    gateway.signal("HUP");
    until("it has reloaded", async || gateway.get("/").await.header("ratelimit-limit") == "2").await;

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

#[tokio::test]
async fn plans_come_from_the_api_and_from_the_upstream_and_outlast_a_restart() {
    let (mut gateway, [first, second, third]) =
        (Paceline::serve(PRESET, "sandbox").await, ["+15550100001", "+15550100002", "+15550100003"]);
    let put = async |path: &str, plan| {
        admin(&gateway, Method::PUT, &format!("/api/plans/{path}"), &json!({ "plan": plan })).await
    };
    for (path, plan, status, named) in [
        ("sender/1", "gold", 422, "gold"),
        ("colour/1", "coexistence", 404, "colour"),
        ("recipient/1", "coexistence", 422, "recipient"),
    ] {
        let refusal = put(path, plan).await;
        assert!(refusal.status == status && refusal.text.contains(named), "{refusal:?}");
    }
    assert!(!put(&format!("account/{KEY}"), "coexistence").await.text.contains(KEY));
    assert_eq!(put("sender/15550100001", "coexistence").await.status, 200);
    for sender in [first, second] {
        gateway.post(&format!("/sandbox/upgrade/{sender}"), &json!({})).await;
    }
    assert_eq!(gateway.post(DIRECT, &message(0)).await.header("paceline-plan"), "");
    assert_eq!(limit_of(&gateway, second).await, "80");

    gateway.restart("TERM").await;
    assert_eq!(
        [limit_of(&gateway, first).await, limit_of(&gateway, second).await, limit_of(&gateway, third).await],
        ["20", "1000", "80"]
    );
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
    for _ in 0..2 {
        let usage = gateway.admin_get("/api/usage/sender/15550100001").await.json();
        assert_eq!(
            (&usage["counters"][0]["limits"][0]["remaining"], &usage["pauses"][0]["quota"]),
            (&8.into(), &"whatsapp_number".into())
        );
        gateway.restart("TERM").await;
    }
    admin(&gateway, Method::DELETE, "/api/usage/sender/15550100001", &json!({})).await;
    gateway.restart("TERM").await;
    let reply = gateway.post(DIRECT, &message(0)).await;
    assert_eq!((reply.status, reply.header("ratelimit-remaining")), (200, "8"));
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
    assert_eq!(
        (with("second").await.header("ratelimit-remaining"), with("bad").await.status, with("bad").await.status),
        ("29", 401, 401)
    );
    assert!(service.seen().iter().map(|seen| seen.head.uri.path()).eq(["/whoami"; 3]));

    service.script(|_| Answer::status(500));
    assert_eq!([with(KEY).await.status, with("new").await.status], [200, 503]);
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
    assert_eq!((gateway.get("/_pacelines").await.status, upstream.seen().len()), (200, 1));
}

#[tokio::test]
async fn metrics_are_bounded_private_and_valid_and_so_are_the_alerts() {
    let gateway = Setup::new("serve", PRESET, "sandbox").arg("--log-format=json").arg("--access-log").start().await;
    for number in 0..400 {
        limit_of(&gateway, &if number == 0 { "<b>a\"\n\\".into() } else { format!("+1555030{number:04}") }).await;
    }
    let text = gateway.admin_get("/metrics").await.text;
    assert!(text.lines().count() < 2_500 && !text.contains("1555030") && !text.contains(KEY));
    assert!(text.contains(&format!(r#"paceline_requests_total{{route="POST {DIRECT}",outcome="admitted"}} 400"#)));
    assert!(text.contains(r#"paceline_sender_requests_total{sender="other",outcome="admitted"} 300"#));
    let mut promtool = spawn(Command::new("promtool").args(["check", "metrics"]).stdin(Stdio::piped()));
    promtool.stdin.take().unwrap().write_all(text.as_bytes()).await.unwrap();
    assert!(promtool.wait().await.unwrap().success());

    let rules = project_file("deploy/alerts.yml");
    assert!(spawn(Command::new("promtool").args(["check", "rules", &rules])).wait().await.unwrap().success());
    for word in std::fs::read_to_string(rules).unwrap().split(|c: char| !c.is_alphanumeric() && c != '_') {
        assert!(!word.starts_with("paceline_") || text.contains(&format!("# TYPE {word} ")), "{word}");
    }
    let log = gateway.setup.log();
    assert_eq!(log.lines().filter(|line| serde_json::from_str::<Value>(line).unwrap()["status"] == 200).count(), 400);
    assert!(!log.contains("1555030"));
}

#[tokio::test]
async fn trace_context_is_passed_on_through_the_queue_and_logged() {
    let upstream = Upstream::start().await;
    let gateway = Setup::new("serve", PRESET, &upstream.url).arg("--access-log").start().await;
    let parent = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
    Reply::to(gateway.request(Method::POST, QUEUED).header("traceparent", parent).body(message(0).to_string())).await;
    gateway.drained().await;
    assert!(upstream.posts()[0].header("traceparent") == parent && gateway.setup.log().contains(parent));
}

#[tokio::test]
async fn every_call_in_the_openapi_description_exists() {
    let gateway = Paceline::serve(PRESET, "sandbox").await;
    let id = gateway.post(QUEUED, &message(0)).await.json()["id"].take();
    for (path, calls) in gateway.admin_get("/api/openapi.json").await.json()["paths"].as_object().unwrap() {
        let path = path.replace("{id}", id.as_str().unwrap()).replace("{key}/{value}", "sender/1");
        for method in calls.as_object().unwrap().keys().filter(|name| *name != "parameters") {
            let status = admin(&gateway, method.to_uppercase().parse().unwrap(), &path, &json!({})).await.status;
            assert!([200, 400, 409].contains(&status), "{method} {path}: {status}");
        }
    }
}
