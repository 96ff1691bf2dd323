//! State that each released format version wrote must still open, with nothing lost. The script `tests/stored/make`
//! wrote the fixtures.

use std::path::PathBuf;

use reqwest::Method;

use crate::harness::*;

const STORED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stored");

/// The folder of each format version's fixtures.
fn versions() -> Vec<PathBuf> {
    let entries = std::fs::read_dir(STORED).unwrap().map(|entry| entry.unwrap().path());
    let versions: Vec<PathBuf> = entries.filter(|path| path.join("state").is_dir()).collect();
    assert!(!versions.is_empty(), "{STORED} has no fixtures");
    versions
}

fn setup(upstream: &Upstream) -> Setup {
    Setup::new("serve", include_str!("../stored/policy.toml"), &upstream.url).env("PACELINE_SECRET", SECRET)
}

fn copy(from: PathBuf, to: PathBuf) {
    std::fs::create_dir(&to).unwrap();
    for entry in std::fs::read_dir(from).unwrap().map(Result::unwrap) {
        let target = to.join(entry.file_name());
        if entry.path().is_dir() {
            copy(entry.path(), target);
        } else {
            std::fs::copy(entry.path(), target).unwrap();
        }
    }
}

async fn assert_the_queue_is_whole(gateway: &Paceline, upstream: &Upstream) {
    assert_eq!(gateway.external_ids("sent").await, ["sent"]);
    assert_eq!(gateway.external_ids("waiting").await, ["waiting"]);
    let body = r#"{"from":"+15550100001","to":"+15550200001","type":"text","externalId":"sent"}"#;
    let repeat = gateway.request_as("stored", Method::POST, QUEUED).header("idempotency-key", "sent").body(body);
    assert_eq!(Reply::to(repeat).await.status, 200);
    assert_eq!(upstream.seen().len(), 0, "the queue is paused, and the key is known to be good");

    gateway.queue(&["resume"]).await;
    gateway.drained().await;
    assert_eq!(upstream.external_ids(), ["waiting"]);
    assert_eq!(upstream.posts()[0].header("x-api-key"), "stored");
}

#[tokio::test]
async fn a_state_folder_opens() {
    for version in versions() {
        println!("case: {}", version.display());
        let upstream = Upstream::start().await;
        let setup = setup(&upstream);
        copy(version.join("state"), setup.path("state"));
        let gateway = setup.start().await;
        for spent in ["/v2/balance", "/me"] {
            assert_eq!(Reply::to(gateway.request_as("stored", Method::GET, spent)).await.status, 429, "{spent}");
        }
        assert_eq!(
            gateway.admin_get(&format!("/api/usage/sender/{SENDER}")).await.json()["plan"]["name"],
            "high_throughput"
        );
        assert_the_queue_is_whole(&gateway, &upstream).await;
    }
}

#[tokio::test]
async fn a_database_opens() {
    for version in versions() {
        println!("case: {}", version.display());
        let stores = Stores::start();
        let upstream = Upstream::start().await;
        stores.postgres.sql(&std::fs::read_to_string(version.join("postgres.sql")).unwrap());
        assert_the_queue_is_whole(&stores.share(setup(&upstream)).start().await, &upstream).await;
    }
}

/// How a run of `send` ended.
struct SendRun {
    code: i32,
    said: String,
    /// How many messages reached the upstream.
    sent: usize,
}

/// Runs `send` on a copy of a stored ledger.
async fn resume_campaign(ledger: PathBuf, rows: &str, flags: &[&str]) -> SendRun {
    let upstream = Upstream::start().await;
    let folder = tempfile::tempdir().unwrap();
    copy(ledger, folder.path().join("state"));
    let mut send = command(folder.path());
    send.args(["send", rows, "--template", &project_file("examples/shipped.json"), "--preset=ycloud"]).args(flags);
    send.args(["--route", &format!("POST {QUEUED}"), "--state=state", "--upstream", &upstream.url]);
    let (code, said) = run(send.envs([("PACELINE_API_KEY", "stored"), ("PACELINE_SECRET", SECRET)])).await;
    SendRun { code, said, sent: upstream.posts().len() }
}

#[tokio::test]
async fn a_campaigns_ledger_opens() {
    for version in versions() {
        println!("case: {}", version.display());
        let SendRun { code, said, sent } =
            resume_campaign(version.join("send"), &project_file("examples/customers.csv"), &[]).await;
        assert_eq!(code, 0, "{said}");
        assert_contains!(said, "3 of 3 rows are sent");
        assert_eq!(sent, 0, "{said}");
    }
}

/// The ledger in `stored/lenient` is of version 1, and has sent every row of the file beside it. It took numbers
/// without a `+`, kept a trunk zero and an apostrophe, and sent a repeated row twice.
#[tokio::test]
async fn rows_that_went_under_laxer_rules_do_not_go_again() {
    let folder = PathBuf::from(STORED).join("lenient");
    let rows = folder.join("rows.csv");
    let longer = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&longer, std::fs::read_to_string(&rows).unwrap() + "+1 555 020 0007,Eve,A-7\n").unwrap();
    for flags in [&[][..], &["--country=any"], &["--country=CN", "--skip-invalid"], &["--allow-repeats"]] {
        let SendRun { code, said, sent } =
            resume_campaign(folder.join("send"), longer.path().to_str().unwrap(), flags).await;
        assert_eq!(code, 0, "{flags:?}: {said}");
        assert_contains!(said, "7 of 7 rows are sent", "{flags:?}");
        assert_eq!(sent, 1, "{flags:?}: {said}");
    }
}

#[tokio::test]
async fn a_row_whose_number_is_mended_afterwards_does_not_go_again() {
    let folder = PathBuf::from(STORED).join("lenient");
    let scratch = tempfile::tempdir().unwrap();
    let mended = scratch.path().join("rows.csv").display().to_string();
    let rows = std::fs::read_to_string(folder.join("rows.csv")).unwrap();
    std::fs::write(&mended, rows.replace("+44 0161", "+44 161").replace("+15550200005,Ben,A-5\n", "")).unwrap();
    let SendRun { code, said, sent } =
        resume_campaign(folder.join("send"), &mended, &["--id-column=phone", "--country=any"]).await;
    assert_eq!(code, 1, "{said}");
    assert_contains!(said, "mostly to the same people");
    assert_eq!(sent, 0, "{said}");
}

#[tokio::test]
async fn the_report_marks_a_row_that_went_to_somebody_else_under_laxer_rules() {
    let folder = PathBuf::from(STORED).join("lenient");
    let scratch = tempfile::tempdir().unwrap();
    let rows = folder.join("rows.csv").display().to_string();
    let report = scratch.path().join("report.csv").display().to_string();
    let said = resume_campaign(folder.join("send"), &rows, &["--country=CN", "--report", &report]).await.said;
    let report = std::fs::read_to_string(report).unwrap();
    let marked: Vec<_> = report.lines().filter(|line| line.contains("somebody else")).map(|line| &line[..1]).collect();
    assert!(marked.contains(&"3"), "the Chinese number went to somebody else:\n{said}{report}");
    assert!(!marked.contains(&"4"), "the British number only had a trunk zero too many:\n{said}{report}");
}
