//! Runs `paceline send` on a file of rows, and reads back what reached the upstream.

use std::process::Stdio;

use rust_xlsxwriter::{Workbook, Worksheet};
use serde_json::{Value, json};
use tokio::process::Command;

use super::*;

/// A folder with a template and a sheet, and an upstream to send to.
pub struct Campaign {
    pub setup: Setup,
    pub upstream: Upstream,
}

/// A CSV file with one row for each numbered recipient.
pub fn sheet(rows: impl IntoIterator<Item = usize>) -> String {
    rows.into_iter().fold("phone,name\n".into(), |text, row| text + &format!("+1555020{row:04},n{row}\n"))
}

impl Campaign {
    pub async fn new(rows: impl AsRef<[u8]>) -> Self {
        let upstream = Upstream::start().await;
        let campaign = Self { setup: Setup::new("pace", PRESET, &upstream.url), upstream };
        campaign.setup.write("rows", rows);
        campaign.template("{{name}}");
        campaign
    }

    pub fn template(&self, text: &str) {
        self.setup.write(
            "template.json",
            json!({ "from": SENDER, "to": "{{phone}}", "type": "text", "text": { "body": text } }).to_string(),
        );
    }

    pub fn command(&self, flags: &[&str]) -> Command {
        let mut command = command(&self.setup.path(""));
        command
            .args(["send", "rows", "--policy", "policy.toml", "--route", &format!("POST {QUEUED}")])
            .args(flags)
            .env("PACELINE_API_KEY", KEY);
        if !flags.iter().any(|flag| ["--via", "--sandbox"].contains(flag)) {
            command.args(["--upstream", &self.upstream.url]);
        }
        if self.setup.path("template.json").exists() {
            command.arg("--template=template.json");
        }
        command
    }

    /// Runs `send`, asserts its exit code and that it prints `expected`, and returns all that it printed.
    pub async fn send(&self, flags: &[&str], code: i32, expected: &str) -> String {
        assert_exits(&mut self.command(flags), code, expected).await
    }

    /// Starts `send`, signals it once `more` further messages have arrived, and returns its exit code.
    pub async fn interrupt(&self, flags: &[&str], more: usize, signal: &str) -> Option<i32> {
        let wanted = self.upstream.posts().len() + more;
        let mut child = self.command(flags).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        until("some rows are sent", async || self.upstream.posts().len() >= wanted).await;
        send_signal(child.id().unwrap(), signal);
        child.wait().await.unwrap().code()
    }

    /// Each message's recipient and text, sorted.
    pub fn delivered(&self) -> Vec<(String, String)> {
        let text = |body: &Value, pointer| body.pointer(pointer).unwrap().as_str().unwrap().to_owned();
        let mut all: Vec<_> = self
            .upstream
            .posts()
            .iter()
            .map(Seen::json)
            .map(|body| (text(&body, "/to"), text(&body, "/text/body")))
            .collect();
        all.sort();
        all
    }

    /// The number that [`sheet`] gave each message's recipient, sorted.
    pub fn recipients(&self) -> Vec<usize> {
        self.delivered().iter().map(|(to, _)| to[8..].parse().unwrap()).collect()
    }

    /// Replaces the rows with a workbook. Its second sheet has a title, a header in B3:C3, and what `fill` writes.
    pub fn workbook(&self, fill: impl FnOnce(&mut Worksheet)) {
        let mut workbook = Workbook::new();
        workbook.add_worksheet().write(0, 0, "Notes").unwrap();
        fill(workbook.add_worksheet().write(0, 0, "Customers").unwrap().write_row(2, 1, ["Phone", "Name"]).unwrap());
        self.setup.write("rows", workbook.save_to_buffer().unwrap());
    }
}
