//! `send` guesses nothing about a recipient or a text, and gives nobody a message twice.

use std::path::PathBuf;
use std::process::Stdio;

use rust_xlsxwriter::{ConditionalFormatCell, ConditionalFormatCellRule, Format, Formula};

use crate::harness::*;

/// The `to` of each delivered message, sorted.
fn recipients(campaign: &Campaign) -> Vec<String> {
    campaign.delivered().into_iter().map(|(to, _)| to).collect()
}

#[tokio::test]
async fn a_number_without_a_plus_needs_its_country() {
    let campaign = Campaign::new("phone,name\n131 2555 0142,a\n8613125550143,b\n+44 0161 496 0123,c\n").await;
    let said = campaign.send(&[], 1, "row 2: \"131 2555 0142\" has no +").await;
    assert_contains!(said, "row 3");
    assert_contains!(said, "--country");
    assert_lacks!(said, "row 4");
    campaign.send(&["--country", "UK"], 2, "GB").await;
    campaign.send(&["--country", "CN"], 0, "3 of 3").await;
    assert_eq!(recipients(&campaign), ["+441614960123", "+8613125550142", "+8613125550143"]);
}

#[tokio::test]
async fn a_number_is_read_after_the_template_is_filled_wherever_the_policy_has_one() {
    let campaign = Campaign::new("phone,name\n07700 900123,a\n").await;
    for (template, expected) in [
        (r#"{"from":"1","to":"+44{{phone}}"}"#, r#""to":"+447700900123""#),
        (r#"{"from":"1","recipient":"+44{{phone}}"}"#, r#""recipient":"+447700900123""#),
        (r#"{"from":"1","recipient":"GB.{{phone}}"}"#, r#""recipient":"GB.07700 900123""#),
        (r#"{"from":"1","to":"{{name}}@example.com, copy@example.com"}"#, r#""to":"a@example.com, copy@example.com""#),
    ] {
        campaign.setup.write("template.json", template);
        campaign.send(&["--dry-run"], 0, expected).await;
    }
}

#[tokio::test]
async fn a_line_of_json_has_its_recipient_read_too() {
    let campaign = Campaign::new(r#"{"from":"15550100001","to":13125550142,"text":{"body":"a"},"price":1.10}"#).await;
    std::fs::remove_file(campaign.setup.path("template.json")).unwrap();
    campaign.send(&[], 1, "row 1: \"13125550142\" has no +").await;
    campaign.send(&["--country", "CN"], 0, "1 of 1").await;
    assert_eq!(recipients(&campaign), ["+8613125550142"]);
    assert_contains!(String::from_utf8_lossy(&campaign.upstream.posts()[0].body), r#""price":1.10"#);
}

#[tokio::test]
async fn only_the_apostrophe_that_marks_digits_as_text_is_dropped() {
    let names = ["'7001", "'0123-AB", "'-5", "'t Hart", "'90s music", "'7001'"];
    let rows: String = names.iter().enumerate().map(|(row, name)| format!("'+1555020000{row},{name}\n")).collect();
    let campaign = Campaign::new(format!("phone,name\n{rows}")).await;
    campaign.send(&[], 0, "6 of 6").await;
    let texts: Vec<String> = campaign.delivered().into_iter().map(|(_, text)| text).collect();
    assert_eq!(texts, ["7001", "0123-AB", "-5", "'t Hart", "'90s music", "'7001'"]);
}

#[tokio::test]
async fn a_cell_whose_value_the_workbook_does_not_show_is_refused() {
    let campaign = Campaign::new("").await;
    campaign.workbook(|sheet| {
        for row in 3..9 {
            sheet.write(row, 1, format!("+1555020000{row}")).unwrap();
        }
        sheet.write(3, 2, Formula::new("=D4*2")).unwrap();
        sheet.write_array_formula(4, 2, 5, 2, "=D4:D5*2").unwrap();
        sheet.write_with_format(6, 2, 46_000, &Format::new().set_num_format_index(71)).unwrap();
        sheet.write_with_format(7, 2, "7001", &Format::new().set_num_format(r#""Order "@"#)).unwrap();
        sheet.write_with_format(8, 2, "plain", &Format::new().set_num_format_index(44)).unwrap();
    });
    let said = campaign.send(&["--skip-invalid"], 3, "1 of 6").await;
    for (row, fault) in
        [(4, "is a formula"), (5, "is a formula"), (6, "is a formula"), (7, "is a date"), (8, "has a format")]
    {
        assert_contains!(said, format!("row {row}: `name` {fault}"));
    }
}

#[tokio::test]
async fn the_same_message_to_one_person_stops_the_run() {
    let rows = "id,phone,name\n1,+1 (555) 020-0001,a\n2,+15550200001,a\n3,Ada@example.com,b\n4,ada@example.com,b\n5,+15550200001,c\n";
    let campaign = Campaign::new(rows).await;
    campaign
        .setup
        .write("template.json", r#"{"from":"1","to":"{{phone}}","externalId":"{{id}}","text":{"body":"{{name}}"}}"#);
    let said = campaign.send(&[], 1, "row 3: it gives the same person the same message as row 2").await;
    assert_contains!(said, "row 5");
    assert_contains!(said, "--allow-repeats");
    assert_eq!(campaign.upstream.seen().len(), 0, "nothing may reach the upstream");
    campaign.send(&["--skip-invalid"], 3, "3 of 5").await;

    let mut reversed: Vec<&str> = rows.lines().collect();
    reversed[1..].reverse();
    campaign.setup.write("rows", reversed.join("\n"));
    campaign.send(&["--skip-invalid"], 3, "3 of 5").await;
    assert_eq!(campaign.upstream.posts().len(), 3, "sorting the sheet does not make the other row the first");
    campaign.send(&["--allow-repeats"], 0, "5 of 5").await;
    campaign.send(&[], 0, "5 of 5").await;
}

#[tokio::test]
async fn new_ids_and_a_new_text_for_the_same_people_stop_the_run() {
    let numbered = |first_id: usize, people: std::ops::Range<usize>| {
        let lines = people.map(|person| format!("{},+1555020{person:04},n\n", first_id + person));
        format!("id,phone,name\n{}", lines.collect::<String>())
    };
    let campaign = Campaign::new(numbered(100, 0..20)).await;
    campaign.send(&["--id-column", "id", "--limit", "4"], 3, "4 of 20").await;
    campaign.template("Hello {{name}}");
    campaign.setup.write("rows", numbered(200, 0..20));
    campaign.send(&["--id-column", "id"], 1, "mostly to the same people").await;
    // The next day's orders, one of them from a customer who has come back.
    campaign.setup.write("rows", numbered(300, 3..9));
    campaign.send(&["--id-column", "id"], 0, "6 of 6").await;
}

#[tokio::test]
async fn a_row_that_an_operator_cancels_stays_cancelled_whenever_that_happens() {
    let campaign = Campaign::new(sheet(0..5)).await;
    campaign.upstream.answers([Answer::ok(), Answer::error(400, "PARAM_INVALID")]);
    let proxy = campaign.setup.start().await;
    let flags = ["--via", &proxy.url, "--retry-failed", "--report", "report.csv"];
    let cancel_one = async |state: &str| {
        let page = proxy.admin_get(&format!("/api/queue/messages?state={state}")).await.json();
        proxy.queue(&["cancel", page["messages"][0]["id"].as_str().unwrap()]).await;
    };
    campaign.send(&["--via", &proxy.url, "--limit", "1"], 1, "1 failed").await;
    cancel_one("failed").await;

    proxy.queue(&["pause"]).await;
    let mut child = campaign.command(&flags).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    until("the rest are handed over", async || proxy.count("waiting").await == 4).await;
    cancel_one("waiting").await;
    child.kill().await.unwrap();
    cancel_one("waiting").await;
    proxy.queue(&["resume"]).await;
    for _ in 0..2 {
        campaign.send(&flags, 3, "3 cancelled").await;
    }
    assert_eq!(campaign.upstream.posts().len(), 3);
    assert_eq!(std::fs::read_to_string(campaign.setup.path("report.csv")).unwrap().matches(",cancelled,").count(), 3);
}

/// Kills a campaign of 150 rows, lets `damage` at the folder of its queue, and runs it again with a new key. Asserts
/// that nobody gets a message twice, and returns how many people got one.
async fn resume_after_a_crash(damage: impl FnOnce(PathBuf)) -> usize {
    let campaign = Campaign::new(sheet(0..150)).await;
    campaign.interrupt(&[], 20, "KILL").await;
    damage(campaign.setup.path("paceline-data/send/queue"));
    let (_, said) = run(campaign.command(&[]).env("PACELINE_API_KEY", "the-new-key")).await;
    let mut distinct = campaign.recipients();
    distinct.dedup();
    assert_eq!(distinct.len(), campaign.upstream.posts().len(), "somebody got a message twice:\n{said}");
    assert_contains!(said, " of 150 rows are sent");
    distinct.len()
}

#[tokio::test]
async fn an_interrupted_campaign_goes_on_with_a_new_key() {
    let reached = resume_after_a_crash(|_| ()).await;
    assert!(reached > 130, "only {reached} of 150 people got their message");
}

#[tokio::test]
async fn an_interrupted_campaign_repeats_nothing_if_its_queue_loses_its_write_ahead_log() {
    resume_after_a_crash(|queue| std::fs::remove_file(queue.join("queue.db-wal")).unwrap()).await;
}

#[tokio::test]
async fn an_interrupted_campaign_repeats_nothing_if_its_queue_is_deleted() {
    resume_after_a_crash(|queue| std::fs::remove_dir_all(queue).unwrap()).await;
}

#[tokio::test]
async fn a_retry_and_an_accent_hide_no_repeat() {
    let campaign = Campaign::new("phone,name\n+15550200001,Zo\u{eb}\n+15550200001,Zoe\u{308}\n").await;
    campaign.send(&[], 1, "same message as row 2").await;
    let invalid = Answer::json(400, &serde_json::json!({ "error": { "code": "PARAM_INVALID" } }));
    campaign.upstream.script(move |seen| if seen.body.is_empty() { Answer::ok() } else { invalid.clone() });
    campaign.send(&["--allow-repeats"], 1, "2 failed").await;
    campaign.send(&["--retry-failed"], 1, "same message as row 2").await;
    assert_eq!(campaign.recipients(), [1, 1]);
}

#[tokio::test]
async fn a_number_that_the_sheet_shows_by_a_rule_is_refused() {
    let campaign = Campaign::new("").await;
    let rule =
        |format| ConditionalFormatCell::new().set_rule(ConditionalFormatCellRule::GreaterThan(1)).set_format(format);
    campaign.workbook(|sheet| {
        for row in [3, 4] {
            sheet.write(row, 1, format!("+1555020000{row}")).unwrap().write(row, 2, 7.5).unwrap();
        }
        sheet.add_conditional_format(3, 2, 3, 2, &rule(Format::new().set_bold())).unwrap();
        sheet.add_conditional_format(4, 2, 4, 2, &rule(Format::new().set_num_format("0.00"))).unwrap();
    });
    campaign.send(&["--skip-invalid"], 3, "conditional format").await;
    assert_eq!(campaign.recipients(), [3]);
}
