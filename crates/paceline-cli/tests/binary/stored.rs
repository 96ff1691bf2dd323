//! What each format version stored opens whole. `stored/make` wrote it.

use std::path::PathBuf;

use reqwest::Method;

use crate::harness::*;

const STORED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stored");

fn versions() -> Vec<PathBuf> {
    let entries = std::fs::read_dir(STORED).unwrap().map(|entry| entry.unwrap().path());
    Some(entries.filter(|path| path.join("state").is_dir()).collect::<Vec<_>>()).filter(|all| !all.is_empty()).unwrap()
}

fn setup(upstream: &Upstream) -> Setup {
    Setup::new("serve", include_str!("../stored/policy.toml"), &upstream.url).env("PACELINE_SECRET", SECRET)
}

fn copy(from: PathBuf, to: PathBuf) {
    std::fs::create_dir(&to).unwrap();
    for entry in std::fs::read_dir(from).unwrap().map(Result::unwrap) {
        match entry.path() {
            folder if folder.is_dir() => copy(folder, to.join(entry.file_name())),
            file => drop(std::fs::copy(file, to.join(entry.file_name())).unwrap()),
        }
    }
}

async fn assert_the_queue_is_whole(gateway: &Paceline, upstream: &Upstream) {
    assert_eq!([gateway.external_ids("sent").await, gateway.external_ids("waiting").await], [["sent"], ["waiting"]]);
    let body = r#"{"from":"+15550100001","to":"+15550200001","type":"text","externalId":"sent"}"#;
    let repeat = gateway.request_as("stored", Method::POST, QUEUED).header("idempotency-key", "sent").body(body);
    assert_eq!(Reply::to(repeat).await.status, 200);
    assert!(upstream.seen().is_empty(), "it is paused, and the key is known to be good");

    gateway.queue(&["resume"]).await;
    gateway.drained().await;
    assert_eq!((upstream.external_ids(), upstream.posts()[0].header("x-api-key")), (vec!["waiting".into()], "stored"));
}

#[tokio::test]
async fn a_state_folder_opens() {
    for version in versions() {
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
        let (stores, upstream) = (Stores::start(), Upstream::start().await);
        stores.postgres.sql(&std::fs::read_to_string(version.join("postgres.sql")).unwrap());
        assert_the_queue_is_whole(&stores.share(setup(&upstream)).start().await, &upstream).await;
    }
}

/// Runs `send` on a copy of a stored ledger. Returns its exit code, what it said, and how many messages it sent.
async fn go_on(ledger: PathBuf, rows: &str, flags: &[&str]) -> (i32, String, usize) {
    let (upstream, folder) = (Upstream::start().await, tempfile::tempdir().unwrap());
    copy(ledger, folder.path().join("state"));
    let mut send = command(folder.path());
    send.args(["send", rows, "--template", &project_file("examples/shipped.json"), "--preset=ycloud"]).args(flags);
    send.args(["--route", &format!("POST {QUEUED}"), "--state=state", "--upstream", &upstream.url]);
    let (code, said) = run(send.envs([("PACELINE_API_KEY", "stored"), ("PACELINE_SECRET", SECRET)])).await;
    (code, said, upstream.posts().len())
}

#[tokio::test]
async fn a_campaigns_ledger_opens() {
    for version in versions() {
        let (code, said, sent) = go_on(version.join("send"), &project_file("examples/customers.csv"), &[]).await;
        assert!(code == 0 && said.contains("3 of 3 rows are sent") && sent == 0, "{said}");
    }
}

/// The ledger in `stored/lenient` is of version 1, and has sent every row of the file beside it. It took numbers
/// without a `+`, kept a trunk zero and an apostrophe, and sent a repeated row twice.
#[tokio::test]
async fn rows_that_went_under_laxer_rules_do_not_go_again() {
    let folder = PathBuf::from(STORED).join("lenient");
    let (rows, longer) = (folder.join("rows.csv"), tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&longer, std::fs::read_to_string(&rows).unwrap() + "+1 555 020 0007,Eve,A-7\n").unwrap();
    for flags in [&[][..], &["--country=any"], &["--country=CN", "--skip-invalid"], &["--allow-repeats"]] {
        let (code, said, sent) = go_on(folder.join("send"), longer.path().to_str().unwrap(), flags).await;
        assert!(code == 0 && said.contains("7 of 7 rows are sent") && sent == 1, "{flags:?}: {said}");
    }
}

#[tokio::test]
async fn a_row_whose_number_is_mended_afterwards_does_not_go_again() {
    let (folder, scratch) = (PathBuf::from(STORED).join("lenient"), tempfile::tempdir().unwrap());
    let [mended, report] = ["rows.csv", "report.csv"].map(|name| scratch.path().join(name).display().to_string());
    let rows = std::fs::read_to_string(folder.join("rows.csv")).unwrap();
    std::fs::write(&mended, rows.replace("+44 0161", "+44 161").replace("+15550200005,Ben,A-5\n", "")).unwrap();
    let (code, said, sent) = go_on(folder.join("send"), &mended, &["--id-column=phone", "--country=any"]).await;
    assert!(code == 1 && said.contains("mostly to the same people") && sent == 0, "{said}");

    // Only the Chinese number went to somebody else. The British one had a trunk zero too many.
    std::fs::write(&mended, rows).unwrap();
    let (_, said, _) = go_on(folder.join("send"), &mended, &["--country=CN", "--report", &report]).await;
    let report = std::fs::read_to_string(report).unwrap();
    let marked: Vec<_> = report.lines().filter(|line| line.contains("somebody else")).map(|line| &line[..1]).collect();
    assert!(marked.contains(&"3") && !marked.contains(&"4"), "{said}{report}");
}
