//! The dashboard in headless Chromium, driven over WebDriver.

use std::os::unix::fs::MetadataExt;

use serde_json::{Value, json};
use tokio::process::{Child, Command};
use tokio::task::JoinSet;

use crate::harness::*;

const ENTER: &str = "\u{e007}";

/// A WebDriver session, with the `chromedriver` process that serves it.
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
        if gateway.setup.path("").metadata().unwrap().uid() == 0 {
            args.push("--no-sandbox");
        }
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

    /// Waits until the element with this id is visible and contains `text`.
    async fn shows(&self, id: &str, text: &str) {
        let shown =
            format!("document.getElementById('{id}').checkVisibility() && document.getElementById('{id}').innerText");
        until(&format!("#{id} shows {text:?}"), async || {
            self.eval(&shown).await.as_str().is_some_and(|shown| shown.contains(text))
        })
        .await;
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
    /// Kills the driver's whole process group, so that the browser ends too.
    fn drop(&mut self) {
        _ = std::process::Command::new("sh")
            .args(["-c", &format!("kill -KILL -{}", self.driver.id().unwrap())])
            .status();
    }
}

/// Chromium is slow to start, so one session goes through every step.
#[tokio::test]
async fn an_operator_signs_in_watches_traffic_searches_and_resolves_by_keyboard() {
    let upstream = Upstream::start().await;
    let policy =
        format!("{PRESET}quotas.whatsapp_direct = {{ per = ['account', 'sender'], limits = [{{ rate = '5/h' }}] }}");
    let gateway = Setup::new("serve", &policy, &upstream.url).env("PACELINE_ADMIN_TOKEN", "sesame").start().await;
    let browser = Browser::open(&gateway).await;
    sign_in(&browser).await;
    an_unknown_message_asks_for_attention(&browser, &gateway, &upstream).await;
    traffic_shows_in_the_tables_and_the_chart(&browser, &gateway, &upstream).await;
    search_for_a_sender(&browser).await;
    resolve_the_unknown_message(&browser).await;
    the_page_fits_a_phone(&browser).await;
    the_page_loads_nothing_foreign(&browser).await;
}

async fn sign_in(browser: &Browser) {
    browser.shows("login", "Admin token").await;
    browser.types(&format!("sesame{ENTER}")).await;
    browser.shows("quiet", "No traffic yet").await;
}

async fn an_unknown_message_asks_for_attention(browser: &Browser, gateway: &Paceline, upstream: &Upstream) {
    upstream.answers([Answer::ok(), Answer::hang_up()]);
    let mut hostile = message(0);
    hostile["externalId"] = "<img src=x>".into();
    gateway.post(QUEUED, &hostile).await;
    browser.shows("attention", "<img src=x>").await;
}

async fn traffic_shows_in_the_tables_and_the_chart(browser: &Browser, gateway: &Paceline, upstream: &Upstream) {
    upstream.script(|_| Answer::ok().header("retry-after", "600").after_millis(300));
    (0..9).map(|n| gateway.post(DIRECT, &message(n))).collect::<JoinSet<_>>().join_all().await;
    gateway.post(QUEUED, &message(1)).await;
    for (id, text) in [("tightest", "100%"), ("pauses", "whatsapp_number"), ("senders", SENDER)] {
        browser.shows(id, text).await;
    }
    until("the chart has its lines", async || browser.eval("document.querySelectorAll('polyline').length").await == 3)
        .await;
}

async fn search_for_a_sender(browser: &Browser) {
    browser.types(&format!("/1 555 010 0001{ENTER}")).await;
    browser.shows("found", "5 an hour (token bucket)").await;
}

async fn resolve_the_unknown_message(browser: &Browser) {
    browser
        .eval("[...document.querySelectorAll('#attention button')].find(b => b.innerText == 'It was sent').focus()")
        .await;
    browser.types(ENTER).await;
    browser.shows("attention", "Every message has an answer").await;
}

async fn the_page_fits_a_phone(browser: &Browser) {
    browser.call("/window/rect", json!({ "width": 380, "height": 800 })).await;
    until("it fits a phone", async || browser.eval("document.documentElement.scrollWidth <= innerWidth").await == true)
        .await;
}

async fn the_page_loads_nothing_foreign(browser: &Browser) {
    let images = browser.eval("document.querySelectorAll('img').length").await;
    assert_eq!(images, 0, "an externalId was rendered as HTML");
    let foreign = "performance.getEntriesByType('resource').map(r => r.name).filter(url => !url.startsWith(origin))";
    assert_eq!(browser.eval(foreign).await, json!([]));
}
