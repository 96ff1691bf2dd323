//! The queue's disk: bounded, full, failing, emptied, and restored from the past.

use reqwest::Method;
use serde_json::Value;

use crate::harness::*;

/// A message whose text has this many bytes.
fn large(number: usize, bytes: usize) -> Value {
    let mut message = message(number);
    message["text"]["body"] = "x".repeat(bytes).into();
    message
}

/// Queues messages until the disk has refused ten in a row, and returns the ids of those that it took.
async fn fill(gateway: &Paceline, bytes: usize) -> Vec<String> {
    let mut ids = Vec::new();
    let mut refused = 0;
    while refused < 10 {
        let reply = gateway.post(QUEUED, &large(ids.len(), bytes)).await;
        if reply.status == 200 {
            ids.push(reply.json()["id"].as_str().unwrap().into());
            refused = 0;
        } else {
            assert_eq!(reply.status, 503, "{reply:?}");
            assert_eq!(reply.header("paceline-outcome"), "not-sent", "{reply:?}");
            refused += 1;
        }
    }
    ids
}

/// A queued route without the preset's rates, which would only make these tests slow.
fn unpaced() -> String {
    format!("routes.'POST {QUEUED}'.queue.reply = 'ycloud'\n")
}

async fn assert_cancels(gateway: &Paceline, id: &str) {
    let output = gateway.queue(&["cancel", id]).await;
    assert!(output.ends_with("is cancelled\n"), "{output}");
}

#[tokio::test]
async fn an_account_past_its_bytes_gets_429_and_others_do_not() {
    on_both_stores("serve", &format!("{PRESET}queue.max_waiting_bytes = '100 kB'"), async |setup, _| {
        let gateway = setup.start().await;
        gateway.queue(&["pause"]).await;
        gateway.enqueue_as(KEY, (0..3).map(|number| large(number, 30_000))).await;
        assert_eq!(gateway.post(QUEUED, &large(3, 30_000)).await.status, 429);
        gateway.enqueue_as("another", [large(4, 30_000)]).await;
        gateway.queue(&["resume"]).await;
        gateway.drained().await;
        gateway.enqueue_as(KEY, [large(3, 30_000)]).await;
    })
    .await;
}

/// Fills the disk with messages of this size. The queue must still start, cancel, deliver and make room.
async fn assert_full_queue_recovers(bytes: usize) {
    let disk = SmallDisk::mount(32);
    let upstream = Upstream::start().await;
    let mut gateway = Setup::new("serve", &unpaced(), &upstream.url).on(&disk).start().await;
    gateway.queue(&["pause"]).await;
    let ids = fill(&gateway, bytes).await;
    assert!(ids.len() * bytes > 12 << 20, "only {} were accepted", ids.len());
    gateway.restart("KILL").await;
    assert_cancels(&gateway, &ids[0]).await;
    gateway.queue(&["resume"]).await;
    gateway.drained().await;
    assert_eq!(gateway.count("sent").await, ids.len() - 1);
    assert_eq!(upstream.posts().len(), ids.len() - 1);
    until("it has room again", async || gateway.post(QUEUED, &large(0, bytes)).await.status == 200).await;
}

#[tokio::test]
async fn a_queue_that_has_filled_its_disk_with_large_messages_recovers() {
    assert_full_queue_recovers(900_000).await;
}

#[tokio::test]
async fn a_queue_that_has_filled_its_disk_with_small_messages_recovers() {
    assert_full_queue_recovers(20_000).await;
}

#[tokio::test]
async fn a_disk_that_another_program_has_filled_stops_only_new_messages() {
    let disk = SmallDisk::mount(64);
    let upstream = Upstream::start().await;
    let mut gateway = Setup::new("serve", &unpaced(), &upstream.url).on(&disk).start().await;
    gateway.queue(&["pause"]).await;
    let ids = gateway.enqueue_as(KEY, (0..300).map(|number| large(number, 20_000))).await;
    let fleeting =
        gateway.request(Method::POST, QUEUED).header("paceline-ttl", "2").body(large(300, 20_000).to_string());
    Reply::to(fleeting).await;
    disk.fill();
    assert_cancels(&gateway, &ids[0]).await;
    disk.fill();
    let late = fill(&gateway, 20_000).await.len();
    disk.fill();
    gateway.restart("KILL").await;
    until("it expires", async || gateway.count("expired").await == 1).await;
    gateway.queue(&["resume"]).await;
    gateway.drained().await;
    assert_eq!(gateway.count("sent").await, 299 + late);
    assert_eq!(upstream.posts().len(), 299 + late);
}

#[tokio::test]
async fn the_file_shrinks_when_its_messages_are_deleted() {
    let upstream = Upstream::start().await;
    let gateway = Paceline::serve(&format!("queue.retention = '1s'\n{}", unpaced()), &upstream.url).await;
    let file_size = |name| gateway.setup.path("state").join(name).metadata().unwrap().len();
    let size = || file_size("queue.db") + file_size("queue.db-wal");
    gateway.queue(&["pause"]).await;
    gateway.enqueue_as(KEY, (0..100).map(|number| large(number, 200_000))).await;
    assert!(size() > 20_000_000, "the queue has only {} bytes", size());
    gateway.queue(&["resume"]).await;
    until("it has shrunk", async || size() < 1_000_000).await;
}

/// `kill -9` keeps the page cache, so only a sync that fails can show that an answer waits for one.
#[tokio::test]
async fn an_accept_waits_for_its_sync_and_is_unknown_if_that_fails() {
    const SYNCS: usize = 12;
    let upstream = Upstream::start().await;
    let setup = Setup::new("serve", &unpaced(), &upstream.url);
    let log = format!("--trace-path={}", setup.path("state/queue.db-wal").display());
    let fault = format!("--inject=fsync,fdatasync:error=EIO:when={}+", SYNCS + 1);
    // With --daemonize, the process that the test holds is paceline and not strace.
    let strace =
        ["strace", "--daemonize", "--follow-forks", "--output=/dev/null", "--trace=fsync,fdatasync", &log, &fault];
    let gateway = setup.under(strace.map(String::from).into()).start().await;
    let mut accepted = 0;
    let mut unknown = 0;
    for number in 0..3 * SYNCS {
        let reply = gateway.post(QUEUED, &message(number)).await;
        assert!([200, 503].contains(&reply.status), "{reply:?}");
        accepted += usize::from(reply.status == 200);
        unknown += usize::from(reply.status == 503 && reply.header("paceline-outcome") == "unknown");
    }
    // A message that arrives while an earlier commit is failing is never written, so it rightly gets `not-sent`.
    assert!(unknown >= SYNCS, "only {unknown} were unknown");
    assert!((1..=SYNCS).contains(&accepted), "{accepted} were accepted on {SYNCS} syncs");
    let sent = upstream.posts().len();
    assert!(sent < SYNCS, "{sent} were sent on {SYNCS} syncs, so some went before `sending` was on the disk");
}

/// Queues the message `m900`, and asserts that nothing is sent and that both the status and the log give `reason`.
async fn assert_is_paused_because(gateway: &Paceline, upstream: &Upstream, reason: &str) {
    let sent = upstream.posts().len();
    gateway.enqueue(900..901).await;
    let status = gateway.queue(&[]).await;
    assert_contains!(status, reason);
    assert_contains!(gateway.setup.log(), reason);
    tokio::time::sleep(std::time::Duration::from_secs(1)).await;
    assert_eq!(upstream.posts().len(), sent, "a paused queue sent a message");
}

/// Deletes these files of a queue that has sent messages. The queue must start paused, and stay so until it is resumed.
async fn assert_starts_paused_without(lost: &[&str]) {
    let upstream = Upstream::start().await;
    let mut gateway = Paceline::serve(PRESET, &upstream.url).await;
    gateway.queue(&["pause"]).await;
    gateway.enqueue(0..5).await;
    gateway.restart("TERM").await;
    gateway.queue(&["resume"]).await;
    gateway.drained().await;
    let setup = gateway.setup.clone();
    gateway.kill().await;
    for name in lost {
        std::fs::remove_file(setup.path("state").join(name)).unwrap();
    }

    let mut gateway = setup.start().await;
    gateway.restart("KILL").await;
    assert_is_paused_because(&gateway, &upstream, "older than paceline last knew it").await;
    gateway.queue(&["resume"]).await;
    gateway.restart("KILL").await;
    gateway.drained().await;
    let sent = upstream.external_ids();
    assert!(sent.contains(&"m900".into()), "the message that the pause held was not sent: {sent:?}");
}

#[tokio::test]
async fn a_queue_that_has_lost_its_write_ahead_log_starts_paused() {
    assert_starts_paused_without(&["queue.db-wal"]).await;
}

#[tokio::test]
async fn a_queue_that_has_lost_all_its_files_starts_paused() {
    assert_starts_paused_without(&["queue.db", "queue.db-wal", "queue.db-shm"]).await;
}

#[tokio::test]
async fn a_backup_of_a_running_queue_has_its_messages_and_starts_paused() {
    let upstream = Upstream::start().await;
    upstream.script(|_| Answer::ok().after_millis(500));
    let gateway = Setup::new("serve", PRESET, &upstream.url).env("PACELINE_SECRET", SECRET).start().await;
    gateway.enqueue(0..60).await;
    let output = gateway.queue(&["backup", "copy.db"]).await;
    assert!(output.starts_with("copy.db has the queue"), "{output}");
    assert_contains!(gateway.queue(&["backup", "copy.db"]).await, "exists already");

    let upstream = Upstream::start().await;
    let elsewhere = Setup::new("serve", PRESET, &upstream.url).env("PACELINE_SECRET", SECRET);
    std::fs::create_dir(elsewhere.path("state")).unwrap();
    std::fs::copy(gateway.setup.path("copy.db"), elsewhere.path("state/queue.db")).unwrap();
    let restored = elsewhere.start().await;
    assert_is_paused_because(&restored, &upstream, "is a backup").await;
    restored.queue(&["resume"]).await;
    restored.drained().await;
    assert_eq!(restored.count("sent").await + restored.count("unknown").await, 61);
}

#[tokio::test]
async fn the_paused_flag_holds_a_queue_until_it_is_resumed() {
    on_both_stores("serve", PRESET, async |setup, upstream| {
        let gateway = setup.arg("--paused").start().await;
        assert_is_paused_because(&gateway, &upstream, "--paused").await;
        gateway.queue(&["resume"]).await;
        gateway.drained().await;
        assert_eq!(upstream.external_ids(), ["m900"]);
    })
    .await;
}

/// Restores a dump in which five sent messages still wait. None of them may be sent again.
async fn assert_restored_database_is_paused(keeps_running: bool) {
    let mut stores = Stores::start();
    let upstream = Upstream::start().await;
    let mut gateway = stores.share(Setup::new("serve", PRESET, &upstream.url)).start().await;
    assert_contains!(gateway.queue(&["backup", "copy.db"]).await, "pg_dump");
    gateway.queue(&["pause"]).await;
    gateway.enqueue(0..5).await;
    let dump = stores.postgres.dump();
    gateway.queue(&["resume"]).await;
    gateway.drained().await;

    gateway.signal("STOP");
    stores.postgres.restart();
    stores.postgres.sql(&format!("DROP SCHEMA paceline CASCADE;\n{dump}\nDELETE FROM paceline.settings;"));
    if keeps_running {
        gateway.signal("CONT");
    } else {
        gateway.restart("KILL").await;
    }
    until("it is paused", async || gateway.queue(&[]).await.contains("older than")).await;
    assert_is_paused_because(&gateway, &upstream, "older than").await;
    assert_eq!(upstream.posts().len(), 5);
}

#[tokio::test]
async fn a_node_that_starts_on_a_restored_database_pauses_it() {
    assert_restored_database_is_paused(false).await;
}

#[tokio::test]
async fn a_running_node_pauses_a_database_that_is_restored_under_it() {
    assert_restored_database_is_paused(true).await;
}
