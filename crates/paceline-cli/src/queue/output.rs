//! What `paceline queue` prints: each result as text for a person, or with `--json` as the admin API gave it.

use paceline_queue::api::{Backlogs, MessageDetail, MessagePage, Pauses, RekeyResult, StateCounts};
use paceline_queue::drain::Hold;
use paceline_queue::message::Selection;
use serde::Serialize;
use serde_json::{Value, json};

use crate::table::{printable, table};

/// A result that the command prints.
pub trait Output: Serialize {
    /// Describes the result for a person.
    fn text(&self) -> String;
}

/// The result of `status`.
#[derive(Serialize)]
pub struct QueueStatus {
    #[serde(flatten)]
    pub backlogs: Backlogs,
    pub counts: StateCounts,
}

/// A message whose state the command has changed.
#[derive(Serialize)]
pub struct Changed(pub MessageDetail);

/// The result of `backup`.
#[derive(Serialize)]
pub struct Backup {
    pub file: String,
    pub bytes: u64,
}

impl Output for QueueStatus {
    fn text(&self) -> String {
        let StateCounts { waiting, sending, sent, failed, expired, cancelled, unknown } = self.counts;
        let counts = [waiting, sending, sent, failed, expired, cancelled, unknown].map(|count| Some(count.to_string()));
        let backlogs = self.backlogs.senders.iter().map(|sender| {
            [
                Some(sender.account.clone()),
                Some(sender.sender.clone()),
                Some(sender.route.clone()),
                Some(sender.backlog.to_string()),
                sender.held_by.as_ref().map(describe_hold),
            ]
        });
        let paragraphs = [
            table(["waiting", "sending", "sent", "failed", "expired", "cancelled", "unknown"], [counts]),
            table(["account", "sender", "route", "backlog", "held by"], backlogs),
            Some(describe_pauses(&self.backlogs.paused)),
            self.backlogs.restored.as_ref().map(|reason| format!("It is paused because {}.", printable(reason))),
        ];
        paragraphs.into_iter().flatten().collect::<Vec<_>>().join("\n\n")
    }
}

impl Output for MessagePage {
    fn text(&self) -> String {
        let rows = self.messages.iter().map(|message| &message.summary).map(|message| {
            [
                Some(message.id.clone()),
                Some(message.status.to_string()),
                Some(message.sender.clone()),
                message.external_id.clone(),
                Some(message.create_time.clone()),
                message.note.clone(),
            ]
        });
        let headings = ["id", "state", "sender", "externalId", "accepted", "note"];
        let table = table(headings, rows).unwrap_or_else(|| "No messages.".into());
        match &self.next {
            Some(id) => format!("{table}\n\nFor the next page, add --before {}", printable(id)),
            None => table,
        }
    }
}

impl Output for MessageDetail {
    /// Lists the fields that have a value, under their names in the JSON.
    fn text(&self) -> String {
        let mut lines = Vec::new();
        for (name, value) in json!(self).as_object().into_iter().flatten() {
            let text = match value {
                Value::Null => continue,
                Value::String(text) => text.clone(),
                other => other.to_string(),
            };
            lines.push(format!("{name:<11} {}", printable(&text)));
        }
        lines.join("\n")
    }
}

impl Output for Changed {
    fn text(&self) -> String {
        format!("{} is {}", printable(&self.0.summary.id), self.0.summary.status)
    }
}

impl Output for Pauses {
    fn text(&self) -> String {
        describe_pauses(&self.paused)
    }
}

impl Output for RekeyResult {
    fn text(&self) -> String {
        let account = printable(&self.account);
        let mut lines =
            vec![format!("Messages moved to the new key: {}. That key's account is {account}.", self.moved)];
        if !self.checked {
            lines.push(format!(
                "The key could not be checked. If it is wrong, run this again with --account {account}."
            ));
        }
        for earlier in &self.moved_before_to {
            let earlier = printable(earlier);
            lines.push(format!(
                "An earlier rekey moved this account's messages. To move those, use --account {earlier}."
            ));
        }
        lines.join("\n")
    }
}

impl Output for Backup {
    fn text(&self) -> String {
        format!(
            "{} has the queue, in {} bytes. To open it you also need PACELINE_SECRET, or else the file `secret` from the \
             state folder.",
            printable(&self.file),
            self.bytes
        )
    }
}

fn describe_hold(hold: &Hold) -> String {
    match hold {
        Hold::Paused(None) => "paused".into(),
        Hold::Paused(Some(reason)) => format!("paused: {reason}"),
        Hold::Halted(reason) => format!("halted: {reason}"),
        Hold::Stopped(reason) => format!("stopped: {reason}"),
        Hold::Unrouted(reason) => format!("unrouted: {reason}"),
        Hold::Throttled(reason) => format!("throttled: {reason}"),
    }
}

fn describe_pauses(pauses: &[Selection]) -> String {
    if pauses.is_empty() {
        return "Nothing is paused.".into();
    }
    let describe = |noun: &str, value: &Option<String>| match value {
        Some(value) => format!("the {noun} {}", printable(value)),
        None => format!("every {noun}"),
    };
    let lines = pauses.iter().map(|pause| {
        format!("Paused: {} of {}.", describe("sender", &pause.sender), describe("account", &pause.account))
    });
    lines.collect::<Vec<_>>().join("\n")
}
