//! Measures `paceline send`: the time and memory that it takes to check, send and resume large files, and how closely
//! it keeps to the paced rate.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rust_xlsxwriter::Workbook;

use crate::{process, proxies, table_head};

const TEMPLATE: &str = r#"{"from":"+15550100001","to":"{{phone}}","type":"text","text":{"body":"Hello {{name}}, order {{order}} has shipped."}}"#;

/// The cost of one run of `paceline send`.
struct Measurement {
    seconds: f64,
    peak_bytes: u64,
}

pub fn run() -> Result<()> {
    let temporary = tempfile::tempdir()?;
    let folder = temporary.path();
    let upstream = proxies::upstream("0,1")?;
    let port = upstream.port;
    std::fs::write(folder.join("template.json"), TEMPLATE)?;
    let row =
        |job: &str, run: Measurement| println!("| {job} | {:.2} | {:.0} |", run.seconds, run.peak_bytes as f64 / 1e6);

    table_head(&["Job", "Seconds", "Peak resident, MB"]);
    for rows in [100_000, 1_000_000] {
        write_csv(folder, rows)?;
        row(&format!("Check and store {rows} rows of CSV"), send(folder, port, None, &["--dry-run"])?);
    }
    for rows in [20_000, 200_000] {
        write_xlsx(folder, rows)?;
        row(
            &format!("Check and store {rows} rows of xlsx"),
            send(folder, port, None, &["--dry-run", "--country=any"])?,
        );
    }
    write_csv(folder, 200_000)?;
    row("Check and store 200000 rows of CSV", send(folder, port, None, &["--dry-run"])?);
    row("Send them with no limit", send(folder, port, None, &[])?);
    row("Resume with nothing left to do", send(folder, port, None, &[])?);

    println!();
    for rate in [60, 1_000] {
        write_csv(folder, rate * 30)?;
        let seconds = send(folder, port, Some(rate), &["--campaign", &rate.to_string()])?.seconds;
        println!(
            "At {rate}/s, {} rows take {seconds:.2} s from start to exit: {:.1}% of the rate.",
            rate * 30,
            3_000.0 / seconds
        );
    }
    Ok(())
}

fn write_csv(folder: &Path, rows: u32) -> Result<()> {
    let mut file = BufWriter::new(File::create(folder.join("rows"))?);
    writeln!(file, "phone,name,order")?;
    for row in 0..rows {
        writeln!(file, "+1 556 {row:07},Zoë {},A-{row}", fastrand::u16(..))?;
    }
    Ok(file.flush()?)
}

fn write_xlsx(folder: &Path, rows: u32) -> Result<()> {
    let mut workbook = Workbook::new();
    let sheet = workbook.add_worksheet().write_row(0, 0, ["phone", "name", "order"])?;
    for row in 1..=rows {
        sheet.write(row, 0, 15_560_000_000 + u64::from(row))?;
        sheet.write_row(row, 1, [format!("Zoë {}", fastrand::u16(..)), format!("A-{row}")])?;
    }
    Ok(workbook.save(folder.join("rows"))?)
}

/// Runs `paceline send` to its end, at `rate` messages a second or without a limit.
fn send(folder: &Path, upstream: u16, rate: Option<u32>, flags: &[&str]) -> Result<Measurement> {
    let limit = rate.map(|rate| format!("{{ rate = '{rate}/s' }}")).unwrap_or_default();
    let policy = format!(
        "preset = 'ycloud'\nquotas.only = {{ per = ['sender'], limits = [{limit}] }}\nroutes.'POST /send'.pace = ['only']"
    );
    std::fs::write(folder.join("policy.toml"), policy)?;
    let mut command = Command::new(process::paceline()?);
    command.current_dir(folder).env("PACELINE_API_KEY", "bench").stdout(Stdio::null()).stderr(Stdio::null());
    command.args(["send", "rows", "--template", "template.json", "--policy", "policy.toml", "--route", "POST /send"]);
    command.args(["--upstream", &format!("http://127.0.0.1:{upstream}")]).args(flags);
    let began = Instant::now();
    let mut child = command.spawn()?;
    let mut peak = 0;
    loop {
        peak = process::peak_bytes(child.id()).unwrap_or(peak);
        if let Some(status) = child.try_wait()? {
            ensure!(status.success(), "{command:?} ended with {status}");
            return Ok(Measurement { seconds: began.elapsed().as_secs_f64(), peak_bytes: peak });
        }
        std::thread::sleep(Duration::from_millis(5));
    }
}
