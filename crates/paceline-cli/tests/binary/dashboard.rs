//! The dashboard in headless Chromium, driven over WebDriver.

use std::os::unix::fs::MetadataExt;

use serde_json::{Value, json};
use tokio::process::{Child, Command};
use tokio::task::JoinSet;

use crate::harness::*;

const ENTER: &str = "\u{e007}";

struct Browser {
    driver: Child,
    session: String,
    client: reqwest::Client,
}

impl Browser {
    async fn open(gateway: &Paceline) -> Self {
        let port = free_port();
        let driver =
            serve_with(Command::new("chromedriver").arg(format!("--port={port}")).process_group(0), port).await;
        let mut browser =
            Self { driver, session: format!("http://127.0.0.1:{port}/session"), client: gateway.client.clone() };
        let profile = format!("--user-data-dir={}", gateway.setup.path("profile").display());
        let mut args =
            vec!["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync", &profile];
        args.extend(["--disable-background-networking", "--disable-component-update"]);
        // Chromium will not start as root with its sandbox on.
        args.extend((gateway.setup.path("").metadata().unwrap().uid() == 0).then_some("--no-sandbox"));
        let started = browser
            .call("", json!({ "capabilities": { "alwaysMatch": { "goog:chromeOptions": { "args": args } } } }))
            .await;
        browser.session += &format!("/{}", started["sessionId"].as_str().unwrap_or_else(|| panic!("{started}")));
        browser.call("/url", json!({ "url": gateway.admin })).await;
        browser
    }

    async fn call(&self, path: &str, body: Value) -> Value {
        Reply::to(self.client.post(format!("{}{path}", self.session)).body(body.to_string())).await.json()["value"]
            .take()
    }

    async fn eval(&self, expression: &str) -> Value {
        self.call("/execute/sync", json!({ "script": format!("return {expression}"), "args": [] })).await
    }

    async fn shows(&self, id: &str, text: &str) {
        let shown =
            format!("document.getElementById('{id}').checkVisibility() && document.getElementById('{id}').innerText");
        until(text, async || self.eval(&shown).await.as_str().is_some_and(|shown| shown.contains(text))).await;
    }

    /// Types wherever the focus is.
    async fn types(&self, keys: &str) {
        let presses: Vec<Value> = keys
            .chars()
            .flat_map(|key| ["keyDown", "keyUp"].map(|kind| json!({ "type": kind, "value": key })))
            .collect();
        self.call("/actions", json!({ "actions": [{ "type": "key", "id": "keyboard", "actions": presses }] })).await;
    }
}

impl Drop for Browser {
    /// The driver's whole group, so that the browser goes with it.
    fn drop(&mut self) {
        _ = std::process::Command::new("sh")
            .args(["-c", &format!("kill -KILL -{}", self.driver.id().unwrap())])
            .status();
    }
}

#[tokio::test]
async fn an_operator_signs_in_watches_traffic_searches_and_resolves_by_keyboard() {
    let upstream = Upstream::start().await;
    let policy =
        format!("{PRESET}quotas.whatsapp_direct = {{ per = ['account', 'sender'], limits = [{{ rate = '5/h' }}] }}");
    let gateway = Setup::new("serve", &policy, &upstream.url).env("PACELINE_ADMIN_TOKEN", "sesame").start().await;
    let browser = Browser::open(&gateway).await;
    browser.shows("login", "Admin token").await;
    browser.types(&format!("sesame{ENTER}")).await;
    browser.shows("quiet", "No traffic yet").await;

    upstream.answers([Answer::ok(), Answer::hang_up()]);
    let mut hostile = message(0);
    hostile["externalId"] = "<img src=x>".into();
    gateway.post(QUEUED, &hostile).await;
    browser.shows("attention", "<img src=x>").await;
    upstream.script(|_| Answer::ok().header("retry-after", "600").after_millis(300));
    (0..9).map(|n| gateway.post(DIRECT, &message(n))).collect::<JoinSet<_>>().join_all().await;
    gateway.post(QUEUED, &message(1)).await;
    for (id, text) in [("tightest", "100%"), ("pauses", "whatsapp_number"), ("senders", SENDER)] {
        browser.shows(id, text).await;
    }
    until("the chart has its lines", async || browser.eval("document.querySelectorAll('polyline').length").await == 3)
        .await;

    browser.types(&format!("/1 555 010 0001{ENTER}")).await;
    browser.shows("found", "5 an hour (token bucket)").await;
    browser
        .eval("[...document.querySelectorAll('#attention button')].find(b => b.innerText == 'It was sent').focus()")
        .await;
    browser.types(ENTER).await;
    browser.shows("attention", "Every message has an answer").await;

    browser.call("/window/rect", json!({ "width": 380, "height": 800 })).await;
    until("it fits a phone", async || browser.eval("document.documentElement.scrollWidth <= innerWidth").await == true)
        .await;
    let is_self_contained = "!document.querySelector('img') && performance.getEntriesByType('resource').every(r => r.name.startsWith(origin))";
    assert_eq!(browser.eval(is_self_contained).await, true);
}
