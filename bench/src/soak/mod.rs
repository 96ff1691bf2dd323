//! A soak test with fault injection, which finds the leaks and rare races that short tests miss.
//!
//! It runs `pace` in front of `serve`, for twenty minutes by default, with reloads, kills, full disks, key rotations,
//! one-off keys, and an upstream that goes down or answers 404. It fails unless memory and file descriptors stay flat,
//! no limit is exceeded, and no message is lost or repeated.

mod node;
mod recorder;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use node::{Footprint, Node};
use recorder::{EMAILS_AN_HOUR, Recorder};
use serde_json::json;
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::{MissedTickBehavior, interval, sleep};

use crate::process::free_port;
use crate::table_head;

/// One kind of request. Each of `workers` tasks starts a request every `millis` milliseconds.
#[derive(Clone, Copy)]
struct Workload {
    path: &'static str,
    prefer: &'static str,
    senders: std::ops::RangeTo<u64>,
    workers: usize,
    millis: u64,
}

const WORKLOADS: [Workload; 5] = [
    // The first two workloads share the first sender's limit.
    Workload { path: "/v2/whatsapp/messages/sendDirectly", prefer: "wait=5", senders: ..1, workers: 8, millis: 100 },
    Workload { path: "/v2/whatsapp/messages", prefer: "wait=5", senders: ..20, workers: 4, millis: 50 },
    Workload {
        path: "/v2/whatsapp/messages/sendDirectly",
        prefer: "wait=5",
        senders: ..9_999_999,
        workers: 2,
        millis: 50,
    },
    Workload { path: "/v2/sms", prefer: "respond-async", senders: ..1, workers: 1, millis: 50 },
    Workload { path: "/v2/emails", prefer: "wait=1", senders: ..1, workers: 1, millis: 500 },
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    Reload,
    Kill,
    UpstreamDown,
    Unrouted,
    FullDisk,
    Rotation,
    Rekey,
}

/// The faults to inject, five seconds apart, on alternating nodes. Their number is odd, so that each fault reaches both
/// nodes as the list repeats.
const FAULTS: [Fault; 19] = {
    use Fault::*;
    [
        Reload,
        Kill,
        UpstreamDown,
        Reload,
        Kill,
        FullDisk,
        Reload,
        Unrouted,
        Reload,
        Kill,
        Reload,
        Reload,
        Rotation,
        Kill,
        Rekey,
        UpstreamDown,
        Reload,
        FullDisk,
        Rekey,
    ]
};

#[tokio::main(flavor = "current_thread")]
pub async fn run(minutes: u64) -> Result<()> {
    let recorder = Arc::new(Recorder::default());
    let upstream = free_port();
    let mut serving = recorder.serve(upstream)?;
    let emails = format!(
        "quotas.emails = {{ per = ['account'], limits = [{{ rate = '{EMAILS_AN_HOUR}/h', algorithm = 'sliding_window' }}] }}"
    );
    let serve = Node::start("serve", &emails, upstream)?;
    let mut nodes = [Node::start("pace", "", serve.port)?, serve];
    let client = reqwest::Client::builder().no_proxy().retry(reqwest::retry::never()).build()?;
    let mut traffic = JoinSet::new();
    for workload in WORKLOADS.into_iter().flat_map(|workload| std::iter::repeat_n(workload, workload.workers)) {
        traffic.spawn(send(workload, client.clone(), nodes[0].port, recorder.clone()));
    }
    for _ in 0..4 {
        traffic.spawn(send_one_off_keys(client.clone(), nodes[1].port));
    }

    let began = Instant::now();
    let length = Duration::from_secs(60 * minutes);
    let mut samples = Vec::new();
    let mut fault_counts = BTreeMap::<Fault, u32>::new();
    for (step, &fault) in FAULTS.iter().cycle().enumerate().take_while(|_| began.elapsed() < length) {
        sleep(Duration::from_secs(5)).await;
        // A restart would hide a leak, so no node is killed in the second half.
        let may_kill = began.elapsed() < length / 2;
        let fault = if fault == Fault::Kill && !may_kill { Fault::Reload } else { fault };
        let node = &mut nodes[step % 2];
        let outage = Duration::from_millis(fastrand::u64(200..8_000));
        match fault {
            Fault::Reload => node.reload(&client).await?,
            Fault::Kill => node.kill_and_restart()?,
            Fault::UpstreamDown => {
                serving.abort();
                sleep(outage / 2).await;
                serving = recorder.serve(upstream)?;
            }
            Fault::Unrouted => {
                recorder.set_unrouted(true);
                sleep(outage).await;
                recorder.set_unrouted(false);
            }
            Fault::FullDisk => {
                // Filling the disk must not block this thread, which also timestamps the upstream's arrivals.
                let disk = node.disk.clone();
                spawn_blocking(move || disk.fill()).await?;
                sleep(outage).await;
                if may_kill {
                    node.kill_and_restart()?;
                    *fault_counts.entry(Fault::Kill).or_default() += 1;
                }
                let disk = node.disk.clone();
                spawn_blocking(move || disk.free()).await?;
            }
            Fault::Rotation => recorder.rotate_key(),
            Fault::Rekey => {
                for node in &nodes {
                    node.rekey(&client, &recorder.key()).await?;
                }
            }
        }
        *fault_counts.entry(fault).or_default() += 1;
        samples.push([nodes[0].footprint()?, nodes[1].footprint()?]);
    }
    traffic.shutdown().await;

    let mut unknown = Vec::new();
    for node in &nodes {
        unknown.extend(node.unknown_once_drained(&client, &recorder.key()).await?);
    }
    let is_flat = report_footprints(&samples);
    println!("\nFaults: {fault_counts:?}.");
    recorder.audit(&unknown)?;
    ensure!(is_flat, "memory or descriptors grew");
    Ok(())
}

/// Prints each node's peak footprint in the last two fifths of the run, and returns whether the peaks stayed flat.
fn report_footprints(samples: &[[Footprint; 2]]) -> bool {
    table_head(&[
        "Process",
        "Resident, MB: at 60 to 80%",
        "At 80 to 100%",
        "Descriptors: at 60 to 80%",
        "At 80 to 100%",
    ]);
    let mut is_flat = true;
    for (index, name) in ["pace", "serve"].into_iter().enumerate() {
        let peak_in = |fifth: usize| {
            let part = &samples[samples.len() * fifth / 5..samples.len() * (fifth + 1) / 5];
            Footprint {
                megabytes: part.iter().map(|sample| sample[index].megabytes).max().unwrap_or(0),
                descriptors: part.iter().map(|sample| sample[index].descriptors).max().unwrap_or(0),
            }
        };
        let earlier = peak_in(3);
        let later = peak_in(4);
        println!(
            "| {name} | {} | {} | {} | {} |",
            earlier.megabytes, later.megabytes, earlier.descriptors, later.descriptors
        );
        is_flat &= later.megabytes <= earlier.megabytes * 11 / 10 + 4;
        is_flat &= later.descriptors <= earlier.descriptors + 32;
    }
    is_flat
}

/// Sends one worker's share of a workload until the task is aborted.
async fn send(workload: Workload, client: reqwest::Client, port: u16, recorder: Arc<Recorder>) {
    static NEXT_ID: AtomicU64 = AtomicU64::new(0);
    let mut ticks = interval(Duration::from_millis(workload.millis));
    ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
    loop {
        ticks.tick().await;
        let id = NEXT_ID.fetch_add(1, Relaxed);
        let from = format!("+1555{:07}", fastrand::u64(workload.senders));
        let body = json!({ "from": from, "to": format!("+1556{id:07}"), "externalId": id.to_string() });
        let request =
            client.post(format!("http://127.0.0.1:{port}{}", workload.path)).header("x-api-key", recorder.key());
        if let Ok(response) = request.header("prefer", workload.prefer).body(body.to_string()).send().await {
            recorder.record_response(id, &response);
        }
    }
}

/// Sends requests with random keys, which the upstream refuses. State that is kept for each key would show as a leak.
async fn send_one_off_keys(client: reqwest::Client, port: u16) {
    let mut ticks = interval(Duration::from_millis(4));
    ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
    loop {
        ticks.tick().await;
        _ = client
            .get(format!("http://127.0.0.1:{port}/v2/balance"))
            .header("x-api-key", fastrand::u64(..))
            .send()
            .await;
    }
}
