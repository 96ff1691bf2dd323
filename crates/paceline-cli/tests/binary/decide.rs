//! `serve --decide` behind the real nginx and Traefik, with the recipes in `deploy/`.

use tokio::process::Command;

use crate::harness::*;

async fn decider() -> Paceline {
    let policy = hourly(2).replace("'/*'", "'POST /limited'");
    Setup::new("serve", &policy, "sandbox").arg("--decide").start().await
}

/// A file of `deploy/`, with its addresses replaced by those of this test.
fn recipe(name: &str, decider: &Paceline, upstream: &Upstream) -> String {
    let text = std::fs::read_to_string(project_file(name)).unwrap();
    text.replace("http://127.0.0.1:8080", &decider.url).replace("http://127.0.0.1:3000", &upstream.url)
}

/// Asserts that the proxy on `port` enforces the limit of two. Returns the reply to the first request.
async fn assert_enforced_at(port: u16, decider: &Paceline, upstream: &Upstream) -> Reply {
    let url = format!("http://127.0.0.1:{port}");
    let client = &decider.client;
    until("it routes", async || Reply::to(client.get(&url)).await.status == 401).await;
    let post = || {
        Reply::to(
            client
                .post(format!("{url}/Limited?a"))
                .header("x-api-key", KEY)
                .header("x-forwarded-uri", "/free")
                .body("body"),
        )
    };
    let first = post().await;
    assert_eq!(first.status, 200);
    assert_eq!(post().await.status, 200);
    let refusal = post().await;
    assert_eq!(refusal.status, 429);
    assert_eq!(refusal.header("ratelimit-remaining"), "0");
    let wait: u32 = refusal.header("retry-after").parse().unwrap();
    assert!((1_000..10_000).contains(&wait), "an hourly limit asks for a wait of {wait} s");
    assert_eq!(refusal.json()["status"], 429);
    let unlimited = Reply::to(client.get(format!("{url}/limited")).header("x-api-key", KEY)).await;
    assert_eq!(unlimited.status, 200, "only POST is limited");
    let bodies: Vec<_> = upstream.posts().into_iter().map(|seen| seen.body).collect();
    assert_eq!(bodies, ["body"; 2]);
    first
}

#[tokio::test]
async fn nginx_enforces_what_it_is_told() {
    let decider = decider().await;
    let upstream = Upstream::start().await;
    let port = free_port();
    let server = recipe("deploy/nginx.conf", &decider, &upstream).replace(":8000", &format!(":{port}"));
    let folders =
        ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|kind| format!("{kind}_temp_path temp;")).concat();
    decider.setup.write(
        "nginx.conf",
        format!("daemon off; master_process off; pid pid; events {{}} http {{ access_log off; {folders}\n{server} }}"),
    );
    let mut nginx = Command::new("nginx");
    let _nginx =
        serve_with(nginx.args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(decider.setup.path("")), port).await;
    assert_eq!(assert_enforced_at(port, &decider, &upstream).await.header("ratelimit-remaining"), "1");
}

#[tokio::test]
async fn traefik_enforces_what_it_is_told() {
    let decider = decider().await;
    let upstream = Upstream::start().await;
    let port = free_port();
    decider.setup.write("routes.yml", recipe("deploy/traefik.yml", &decider, &upstream));
    let mut traefik = Command::new("traefik");
    traefik
        .current_dir(decider.setup.path(""))
        .args(["--providers.file.filename=routes.yml", "--global.checkNewVersion=false"]);
    let _traefik = serve_with(traefik.arg(format!("--entryPoints.web.address=127.0.0.1:{port}")), port).await;
    assert_enforced_at(port, &decider, &upstream).await;
    assert_eq!(upstream.posts()[0].header("ratelimit-remaining"), "1");
}

#[tokio::test]
async fn without_forwarding_headers_the_request_itself_is_decided() {
    let decider = decider().await;
    assert_eq!(decider.post("/limited", &message(0)).await.header("ratelimit-remaining"), "1");
}

#[tokio::test]
async fn a_policy_that_needs_the_body_or_an_untrusted_address_is_refused() {
    let by_address = "quotas.q = { per = ['client_ip'], limits = [] }\nroutes.'/*'.enforce = ['q']";
    for (policy, expected) in [(PRESET, "has a key or a cost in the body"), (by_address, "trusted_proxies")] {
        assert_exits(&mut Setup::new("serve", policy, "sandbox").arg("--decide").command(), 2, expected).await;
    }
}
