//! `send`: how it reads a file of rows, what it reports, and how it resumes after an interruption.

use std::process::Stdio;

use rust_xlsxwriter::{ExcelDateTime, Format};
use serde_json::{Value, json};

use crate::harness::*;

#[tokio::test]
async fn a_cell_is_sent_as_typed_and_is_inert_in_the_report() {
    let campaign =
        Campaign::new("phone,name\n+15550200000,\"a \"\"b\"\"\nc\\\"\n+15550200001,{{phone}}\n+15550200002,=SUM(A1)\n")
            .await;
    campaign.setup.write(
        "template.json",
        r#"{"from":"+15550100001","to":"{{phone}}","externalId":"{{name}}","text":{"body":"{{ Name }}"}}"#,
    );
    campaign.send(&["--report", "report.csv"], 0, "3 of 3 rows are sent").await;
    let texts: Vec<String> = campaign.delivered().into_iter().map(|(_, text)| text).collect();
    assert_eq!(texts, ["a \"b\"\nc\\", "{{phone}}", "=SUM(A1)"]);
    let report = std::fs::read_to_string(campaign.setup.path("report.csv")).unwrap();
    let last_row = report.lines().nth(3).unwrap_or_default();
    assert!(last_row.starts_with("4,sent,up"), "{report}");
    assert!(last_row.ends_with(",'=SUM(A1),"), "{report}");
}

#[tokio::test]
async fn the_report_may_not_overwrite_the_rows() {
    let campaign = Campaign::new(sheet(0..3)).await;
    campaign.send(&["--report", "./rows"], 2, "would overwrite").await;
}

#[tokio::test]
async fn files_as_people_save_them_give_the_same_messages() {
    let campaign = Campaign::new("phone,name\n+15550200001,Zoë\n+15550200002,\"美咲,\nsan\"\n").await;
    let bodies = async || {
        let said = campaign.send(&["--dry-run", "--country", "any"], 0, "2 messages to send").await;
        said.lines().filter_map(|line| Some(line.split_once(": ")?.1.to_owned())).collect::<Vec<_>>()
    };
    let clean = bodies().await;
    assert_contains!(clean[0], r#""to":"+15550200001""#);
    assert_contains!(clean[0], r#""externalId":"pl-"#);
    for variant in [
        "\u{feff}\"Phone\"; NAME \r\n15550200001;Zoë\r\n;\r\n\r\n+1 (555) 020-0002;\"美咲,\r\nsan\"",
        "Customers, January\n\nid\tname\tphone\n1\t Zoë \t15550200001.0\n2\t\"美咲,\nsan\"\t'0015550200002\n",
        "sep=|\rphone|name|note\r+15550200001|Zoë|\r+15550200002|\"美咲,\rsan\"|5\" wide\r",
    ] {
        campaign.setup.write("rows", variant);
        assert_eq!(bodies().await, clean, "{variant}");
    }
    campaign.workbook(|sheet| {
        sheet
            .write_with_format(3, 1, 15_550_200_001_u64, &Format::new().set_num_format("+0 000 000 0000"))
            .unwrap()
            .write(3, 2, "Zoë")
            .unwrap();
        sheet.write(7, 1, 15_550_200_002_u64).unwrap().write(7, 2, "美咲,\nsan").unwrap();
    });
    assert_eq!(bodies().await, clean);
    assert!(!campaign.setup.path("paceline-data").exists(), "a dry run created the state folder");
    assert_eq!(campaign.upstream.seen().len(), 0, "nothing may reach the upstream");
}

#[tokio::test]
async fn an_ambiguous_or_damaged_row_is_named_before_anything_is_sent() {
    let campaign = Campaign::new("").await;
    let long = [b"+15550200001,".as_slice(), &[b'x'; 70_000]].concat();
    let endless = vec![b'x'; 2 << 20];
    for (row, expected) in [
        (&b"1.55502E+10,a"[..], "row 4: `phone` is 1.55502E+10, a number in scientific notation"),
        (b"+15550200001,Zo\xeb", "row 4: `name` has bytes that are not UTF-8"),
        (b"+15550200001, ", "row 4: `name` is empty"),
        (b"+15550200001,#N/A", "row 4: `name` is #N/A"),
        (b"+15550200001,Lovelace, Ada", "row 4: it has 3 cells"),
        (b"+15550200001,\"Big\" Joe", "row 4: a quoted cell has text after it"),
        (b"+15550200001, \"Ada\"", "or a space before it"),
        (b"+15550200001", "row 4: it has 1 cells and the header 2"),
        (b"+15550200001,#SPILL!", "in place of a value"),
        (b"+15550200001,\"Joe\n+15550200002,Ann", "row 4: a quote opens and never closes"),
        (b"(555) 020-0001,a", "row 4: \"(555) 020-0001\" has no + before a country code"),
        (b"13125550142,a", "--country"),
        (b"+1 555 020 001,a", "too few digits"),
        (b"a@example.com ::: a@example.org,a", "more than one recipient"),
        (b"15550200001.5,a", "has a fraction"),
        (b"Total,3", "neither a phone number"),
        (b"Phone,Name", "row 4: it repeats the header"),
        (&long, "row 4: `name` is over 64 KiB"),
        (&endless, "row 4: it is over 1 MiB"),
    ] {
        campaign.setup.write("rows", [b"phone,name\r\n+15550200000,\"a\nb\"\r\n\r\n", row].concat());
        campaign.send(&[], 1, expected).await;
    }
    assert_eq!(campaign.upstream.seen().len(), 0, "nothing may reach the upstream");
}

#[tokio::test]
async fn a_file_without_a_usable_header_or_rows_is_refused() {
    let campaign = Campaign::new("").await;
    for (rows, expected) in [
        (&b"phone;nom\n1;a"[..], "no column is called `name`; row 1 has: phone | nom"),
        (b"phone,name,Name\n", "more than one column is called `name`"),
        (b"\xff\xfep\0h\0", "not UTF-8"),
        (b"phone,name\n", "has no rows"),
        (b"phon,name\n+15550200001,a\nphone,name\n+15550200002,b", "row 2: it looks like data"),
    ] {
        campaign.setup.write("rows", rows);
        campaign.send(&[], 1, expected).await;
    }
    assert_eq!(campaign.upstream.seen().len(), 0, "nothing may reach the upstream");
}

#[tokio::test]
async fn a_template_with_a_broken_mark_is_refused() {
    let campaign = Campaign::new(sheet(0..1)).await;
    campaign.template("{{name}");
    campaign.send(&[], 2, "broken mark").await;
    assert_eq!(campaign.upstream.seen().len(), 0, "nothing may reach the upstream");
}

#[tokio::test]
async fn a_number_in_a_workbook_is_sent_as_it_is_shown_or_not_at_all() {
    let campaign = Campaign::new("").await;
    for (number, format, code, expected) in [
        (0.1 + 0.2, "General", 0, r#""body":"0.3""#),
        (123.0, "00000", 0, r#""body":"00123""#),
        (19.9, "0.00", 0, r#""body":"19.90""#),
        (1.0, "0%", 1, "row 4: `name` is a number with a format"),
        (-12.0, "00000", 0, r#""body":"-00012""#),
        (13_800_138_000.0, "+86 000 0000 0000", 1, "a number with a format"),
        (7_700_900_123.0, "00000 000000", 0, r#""body":"07700 900123""#),
        (5_550_200_001.0, "[<=9999999]###-####;(###) ###-####", 0, r#""body":"(555) 020-0001""#),
        (42.0, r#""No. "0000"#, 0, r#""body":"No. 0042""#),
        (1.0 / 3.0, "General", 1, "more decimals than the sheet shows"),
        (1_234.0, "#,##0", 1, "a number with a format"),
        (1e17, "0", 1, "over 15 digits"),
    ] {
        println!("case: {number} in the format {format}");
        let format = Format::new().set_num_format(format);
        campaign.workbook(|sheet| {
            sheet.write(3, 1, SENDER).unwrap();
            sheet.write_with_format(3, 2, number, &format).unwrap();
        });
        campaign.send(&["--dry-run"], code, expected).await;
    }
}

#[tokio::test]
async fn a_date_in_a_workbook_is_refused() {
    let campaign = Campaign::new("").await;
    let date = ExcelDateTime::from_ymd(2030, 1, 2).unwrap();
    let format = Format::new().set_num_format("d/m/yy");
    campaign.workbook(|sheet| {
        sheet.write(3, 1, SENDER).unwrap();
        sheet.write_with_format(3, 2, &date, &format).unwrap();
    });
    campaign.send(&["--dry-run"], 1, "is a date").await;
}

/// Interrupts a campaign, kills its second run, and runs it to its end on a shorter sheet in another order.
async fn assert_resumes_after_interruptions(uses_pace: bool) {
    let campaign = Campaign::new(sheet(0..200)).await;
    let proxy = campaign.setup.start().await;
    let flags = if uses_pace { vec!["--via", &proxy.url] } else { vec![] };
    assert_eq!(campaign.interrupt(&flags, 20, "INT").await, Some(3));
    let delivered = campaign.recipients().len();
    assert!(delivered < 150, "{delivered} rows went despite the interruption");
    assert_eq!(proxy.count("waiting").await, 0, "the interruption left rows with the proxy");
    assert_eq!(campaign.interrupt(&flags, 10, "KILL").await, None);

    campaign.setup.write("rows", sheet((0..190).rev()));
    let (_, said) = run(&mut campaign.command(&flags)).await;
    let mut recipients = campaign.recipients();
    let delivered = campaign.recipients().len();
    recipients.dedup();
    let unknown = said.lines().find_map(|line| line.split_once(" unknown:")?.0.parse().ok()).unwrap_or(0);
    assert_contains!(said, "went in an earlier run");
    assert_contains!(said, format!("{} of 190", 190 - unknown));
    assert_eq!(recipients.len(), delivered, "somebody got a message twice");
    assert!(delivered + unknown >= 190, "only {delivered} are delivered and {unknown} unknown");
    assert!(recipients.last() < Some(&190), "a row that was taken out of the sheet went: {recipients:?}");
}

#[tokio::test]
async fn after_any_interruption_send_sends_only_what_has_not_gone() {
    assert_resumes_after_interruptions(false).await;
}

#[tokio::test]
async fn after_any_interruption_send_via_pace_sends_only_what_has_not_gone() {
    assert_resumes_after_interruptions(true).await;
}

#[tokio::test]
async fn a_template_mended_halfway_writes_to_nobody_twice() {
    let campaign = Campaign::new(sheet(0..10)).await;
    campaign.send(&["--sandbox"], 0, "10 of 10").await;
    campaign.send(&["--limit", "4"], 3, "6 waiting").await;
    campaign.template("Hello {{name}}");
    campaign.send(&[], 1, "--id-column").await;
    campaign.setup.write("rows", sheet(0..10).replace('+', ""));
    campaign.send(&["--id-column", "PHONE", "--country", "any"], 0, "4 rows went in an earlier run").await;
    assert_eq!(campaign.recipients(), Vec::from_iter(0..10));
    campaign.send(&["--campaign", "again", "--country", "any"], 0, "10 of 10").await;
    assert_eq!(campaign.recipients().len(), 20);
}

#[tokio::test]
async fn an_id_column_may_not_repeat_a_value() {
    let campaign = Campaign::new(sheet([1, 2, 1])).await;
    campaign.send(&["--id-column", "phone"], 1, "row 4: `phone` is the same as in row 2").await;
}

#[tokio::test]
async fn send_says_what_failed_was_skipped_and_is_unknown_and_retries_only_the_failed() {
    let campaign = Campaign::new(sheet([0, 1, 2, 3]) + "none,x\n").await;
    campaign.upstream.script(|seen| match seen.body.iter().rev().find(|byte| byte.is_ascii_digit()) {
        Some(b'0') => Answer::json(400, &json!({ "error": { "code": "PARAM_INVALID" } })),
        Some(b'1') => Answer::status(500),
        _ => Answer::ok(),
    });
    let said = campaign.send(&["--skip-invalid"], 3, "2 of 5 rows are sent").await;
    for part in ["1 failed", "PARAM_INVALID", "1 unknown", "1 skipped"] {
        assert_contains!(said, part);
    }
    campaign.upstream.answers([]);
    campaign.send(&["--skip-invalid"], 3, "2 of 5").await;
    campaign.send(&["--skip-invalid", "--retry-failed"], 3, "3 of 5").await;
    assert_eq!(campaign.recipients(), [0, 0, 1, 2, 3]);
}

#[tokio::test]
async fn a_row_that_is_retried_by_send_cannot_be_retried_in_the_queue_too() {
    let campaign = Campaign::new(sheet([0])).await;
    let proxy = campaign.setup.start().await;
    let refusal = Answer::error(400, "PARAM_INVALID");
    campaign.upstream.script(move |seen| if seen.head.method == "POST" { refusal.clone() } else { Answer::ok() });
    campaign.send(&["--via", &proxy.url], 1, "1 failed").await;
    let failed = proxy.admin_get("/api/queue/messages").await.json()["messages"][0]["id"].take();
    campaign.upstream.answers([]);
    campaign.send(&["--via", &proxy.url, "--retry-failed"], 0, "1 of 1").await;
    let path = format!("/api/queue/messages/{}/retry", failed.as_str().unwrap());
    assert_eq!(proxy.admin(reqwest::Method::POST, &path, "").await.status, 409);
}

#[tokio::test]
async fn a_halted_account_or_a_wrong_key_leaves_the_rows_waiting() {
    let campaign = Campaign::new(sheet(0..30)).await;
    campaign.upstream.script(|_| Answer::status(401));
    campaign.send(&[], 1, "does not accept this credential").await;
    let empty = Answer::json(403, &json!({ "error": { "code": "BALANCE_INSUFFICIENT" } }));
    campaign.upstream.answers(vec![Answer::ok(); 6].into_iter().chain(vec![empty; 100]));
    assert_contains!(campaign.send(&[], 3, "BALANCE_INSUFFICIENT").await, "25 waiting");
    let before = campaign.upstream.posts().len();
    campaign.upstream.answers([]);
    campaign.send(&[], 0, "30 of 30").await;
    assert_eq!(campaign.upstream.posts().len() - before, 25);
}

#[tokio::test]
async fn a_line_of_json_lines_is_a_body_and_one_recipients_keep_their_order() {
    let line =
        |number| format!("{{\"from\":\"{SENDER}\",\"to\":\"{SENDER}\",\"big\":1.10,\"externalId\":\"m{number}\"}}\r\n");
    let campaign = Campaign::new(format!("\u{feff}{}\n{{\"to\":1}}\n[", (0..20).map(line).collect::<String>())).await;
    std::fs::remove_file(campaign.setup.path("template.json")).unwrap();
    let said =
        campaign.send(&["--skip-invalid", "--allow-repeats"], 3, "row 22: The request needs the field /from").await;
    assert_contains!(said, "row 23: it is not a JSON");
    let bodies: Vec<_> = campaign.upstream.posts().into_iter().map(|seen| seen.body).collect();
    let lines: Vec<_> = (0..20).map(|number| line(number).trim().to_owned()).collect();
    assert_eq!(bodies, lines);
}

#[tokio::test]
async fn via_must_be_a_pace() {
    let campaign = Campaign::new(sheet(0..3)).await;
    let gateway = Paceline::serve(PRESET, &campaign.upstream.url).await;
    campaign.send(&["--via", &gateway.url], 1, "is not a `paceline pace`").await;
    assert_eq!(campaign.upstream.seen().len(), 0, "nothing may reach the upstream");
}

#[tokio::test]
async fn an_id_column_does_not_hide_a_changed_id_or_another_list() {
    let campaign = Campaign::new("id,phone,name\n001,+15550200001,a\n").await;
    campaign.send(&["--id-column", "id"], 0, "1 of 1").await;
    for (rows, expected) in
        [("1,+15550200001,a", "sent before under another id"), ("001,+15550200009,z", "somebody else")]
    {
        campaign.setup.write("rows", format!("id,phone,name\n{rows}\n"));
        campaign.send(&["--id-column", "id"], 1, expected).await;
    }
    assert_eq!(campaign.recipients(), [1]);
}

#[tokio::test]
async fn renumbering_a_few_rows_repeats_none() {
    let numbered = |rows: &[usize]| {
        let lines = rows.iter().enumerate().map(|(id, row)| format!("{id},+1555020{row:04},n{row}\n"));
        format!("id,phone,name\n{}", lines.collect::<String>())
    };
    let campaign = Campaign::new(numbered(&[0, 1, 2, 3, 4])).await;
    campaign.send(&["--id-column", "id"], 0, "5 of 5").await;
    campaign.setup.write("rows", numbered(&[0, 1, 2, 9, 3, 4]));
    campaign.send(&["--id-column", "id"], 1, "sent before under another id").await;
    assert_eq!(campaign.recipients(), [0, 1, 2, 3, 4]);
}

#[tokio::test]
async fn rows_that_went_by_one_route_do_not_pass_for_sent_by_another() {
    let campaign = Campaign::new(sheet(0..1)).await;
    campaign.send(&[], 0, "1 of 1").await;
    let mut other = command(&campaign.setup.path(""));
    other.args(["send", "rows", "--preset=ycloud", "--route=POST /v2/voices", "--template=template.json"]);
    other.args(["--upstream", &campaign.upstream.url]).env("PACELINE_API_KEY", KEY);
    assert_exits(&mut other, 1, "by POST /v2/voices").await;
}

#[tokio::test]
async fn one_recipients_rows_keep_their_order_through_interruptions() {
    let texts: Vec<String> = (0..150).map(|row| format!("n{row}")).collect();
    let rows: String = texts.iter().map(|text| format!("+15550200001,{text}\n")).collect();
    let campaign = Campaign::new(format!("phone,name\n{rows}")).await;
    campaign.setup.write("policy.toml", WITHOUT_PAIR_RATE);
    campaign.upstream.script(|_| Answer::ok().after_millis(100));
    for _ in 0..6 {
        assert_eq!(campaign.interrupt(&[], 2, "INT").await, Some(3));
    }
    campaign.upstream.answers([]);
    campaign.send(&[], 0, "150 of 150").await;
    let arrived: Vec<Value> =
        campaign.upstream.posts().iter().map(|post| post.json()["text"]["body"].clone()).collect();
    assert_eq!(arrived, texts);
}

#[tokio::test]
async fn an_interruption_withdraws_all_that_waits_in_one_step() {
    let campaign = Campaign::new(sheet(0..100)).await;
    let proxy = campaign.setup.start().await;
    proxy.queue(&["pause"]).await;
    let mut child =
        campaign.command(&["--via", &proxy.url]).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    until("all are handed over", async || proxy.count("waiting").await == 100).await;
    send_signal(child.id().unwrap(), "INT");
    child.wait().await.unwrap();
    let page = proxy.admin_get("/api/queue/messages?state=cancelled&limit=1000").await.json();
    let cancelled = page["messages"].as_array().unwrap();
    assert_eq!(cancelled.len(), 100);
    let withdrawn_at = cancelled[0]["updateTime"].as_str().unwrap();
    for message in cancelled {
        assert_eq!(message["updateTime"], withdrawn_at, "{message}");
    }
}

#[tokio::test]
async fn a_dry_run_after_a_crash_counts_no_waiting_row_as_gone() {
    let campaign = Campaign::new(sheet(0..300)).await;
    campaign.interrupt(&[], 5, "KILL").await;
    assert_lacks!(campaign.send(&["--dry-run"], 0, "rows with the queue").await, "300 rows went");
}

#[tokio::test]
async fn a_rehearsal_or_a_run_that_could_not_start_marks_nothing_as_sent() {
    let campaign = Campaign::new(sheet(0..3)).await;
    let sandbox = Setup::new("pace", PRESET, "sandbox").start().await;
    campaign.send(&["--via", &sandbox.url], 0, "nothing is really sent").await;
    campaign.upstream.script(|_| Answer::status(503));
    assert_eq!(run(campaign.command(&[]).env("PACELINE_API_KEY", "mistyped")).await.0, 1);
    campaign.upstream.answers([]);
    campaign.send(&["--report", "/dev/stdout"], 0, "4,sent,").await;
    assert_eq!(campaign.recipients(), [0, 1, 2]);
}

#[tokio::test]
async fn a_campaign_goes_on_at_another_upstream_only_with_upstream_moved() {
    let campaign = Campaign::new(sheet(0..3)).await;
    campaign.send(&[], 0, "3 of 3").await;
    let elsewhere = Setup::new("pace", PRESET, &campaign.upstream.url.replace("127.0.0.1", "localhost")).start().await;
    campaign.send(&["--via", &elsewhere.url], 1, "have gone to 127.0.0.1").await;
    campaign.send(&["--via", &elsewhere.url, "--upstream-moved"], 0, "3 rows went in an earlier run").await;
}

#[tokio::test]
async fn a_hidden_row_is_neither_sent_nor_left_out_in_silence() {
    let campaign = Campaign::new("").await;
    campaign.workbook(|sheet| {
        for row in 0..3 {
            sheet.write_row(3 + row, 1, [format!("+1555020000{row}"), "n".into()]).unwrap();
        }
        sheet.set_name("A & B").unwrap().set_row_hidden(4).unwrap();
    });
    let (code, said) = run(&mut campaign.command(&[])).await;
    assert_ne!(code, 0, "{said}");
    assert_contains!(said, "hidden or filtered");
    assert_eq!(campaign.upstream.posts().len(), 0, "nothing may reach the upstream");
    run(&mut campaign.command(&["--skip-invalid"])).await;
    assert_eq!(campaign.recipients(), [0, 2]);
}
