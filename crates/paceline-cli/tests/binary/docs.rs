//! The manual as a reader uses it: each policy loads, and each page's commands run in order, from an empty folder.

use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, Instant};

use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};

use crate::harness::*;

/// Each page's blocks of code in one language.
pub fn blocks(language: &str) -> Vec<(PathBuf, Vec<String>)> {
    let docs = std::fs::read_dir(project_file("docs")).unwrap().map(|entry| entry.unwrap().path());
    let pages =
        docs.filter(|path| path.extension().is_some_and(|kind| kind == "md")).chain([project_file("README.md").into()]);
    let of_page = |page: PathBuf| {
        let text = std::fs::read_to_string(&page).unwrap();
        let blocks = text
            .split(&format!("```{language}\n"))
            .skip(1)
            .map(|rest| rest.split("```").next().unwrap().into())
            .collect();
        (page, blocks)
    };
    pages.map(of_page).collect()
}

#[tokio::test]
async fn every_policy_passes_check() {
    let setup = Setup::new("check", "", "sandbox");
    let mut checked = 0;
    let manifest = std::fs::read_to_string(project_file("deploy/kubernetes.yml")).unwrap();
    let embedded = manifest.split_once("policy.toml: |\n").unwrap().1.split("---").next().unwrap().to_owned();
    for policy in blocks("toml").into_iter().flat_map(|(_, blocks)| blocks).chain([embedded]) {
        setup.write("policy.toml", &policy);
        let (code, said) = run(command(&setup.path("")).args(["check", "policy.toml"])).await;
        assert_eq!(code, 0, "{policy}: {said}");
        checked += 1;
    }
    assert!(checked > 1, "no policy was found in the pages");
}

/// A port that the manual names, and the free port that stands in for it.
struct MovedPort {
    documented: &'static str,
    free: String,
}

/// The ports of `serve` or of `pace`, and the process that the page last started on them.
struct Server {
    listen: MovedPort,
    admin: MovedPort,
    process: Option<Child>,
}

impl Server {
    fn new(listen: &'static str, admin: &'static str) -> Self {
        let moved = |documented| MovedPort { documented, free: format!(":{}", free_port()) };
        Self { listen: moved(listen), admin: moved(admin), process: None }
    }

    /// Replaces the running process, and waits for the new one's banner.
    async fn start(&mut self, mut shell: Command, line: &str) {
        if let Some(mut earlier) = self.process.take() {
            earlier.kill().await.unwrap();
        }
        let mut process = spawn(shell.stdout(Stdio::piped()).stderr(Stdio::null()));
        let mut banner = BufReader::new(process.stdout.take().unwrap()).lines();
        while let Some(printed) = banner.next_line().await.unwrap() {
            if printed.contains("curl") {
                self.process = Some(process);
                return;
            }
        }
        panic!("the server did not start: {line}");
    }
}

/// Someone following one page, with the usual ports moved to free ones.
struct Reader<'s> {
    folder: tempfile::TempDir,
    stores: &'s Stores,
    upstream: &'s Upstream,
    serve: Server,
    pace: Server,
}

impl<'s> Reader<'s> {
    fn new(stores: &'s Stores, upstream: &'s Upstream) -> Self {
        let folder = tempfile::tempdir().unwrap();
        std::os::unix::fs::symlink(project_file("examples"), folder.path().join("examples")).unwrap();
        Self { folder, stores, upstream, serve: Server::new(":8080", ":8081"), pace: Server::new(":8090", ":8091") }
    }

    fn shell(&self, line: &str) -> Command {
        let binaries = Path::new(env!("CARGO_BIN_EXE_paceline")).parent().unwrap().display();
        let mut line = line.to_owned();
        for port in [&self.serve.listen, &self.serve.admin, &self.pace.listen, &self.pace.admin] {
            line = line.replace(port.documented, &port.free);
        }
        let line = line.replace("http://127.0.0.1:3000", &self.upstream.url);
        let server = if line.contains("paceline pace") { &self.pace } else { &self.serve };
        let mut shell = Command::new("bash");
        shell.current_dir(&self.folder).args(["-eo", "pipefail", "-c", &line]).kill_on_drop(true).stdin(Stdio::null());
        shell
            .env("PATH", format!("{binaries}:{}", std::env::var("PATH").unwrap()))
            .env("no_proxy", "*")
            .env("HOME", self.folder.path())
            .env("PACELINE_LISTEN", &server.listen.free)
            .env("PACELINE_ADMIN", &server.admin.free)
            .env("REDIS_URL", &self.stores.redis.url)
            .env("DATABASE_URL", &self.stores.postgres.url)
            .env("SECRET", SECRET);
        shell
    }

    /// Runs one line of the page. Returns what the line printed, or nothing if it starts a server or is skipped.
    async fn follow(&mut self, line: &str) -> String {
        let line = line.split(" # ").next().unwrap().trim().replace("cargo run --release --", "paceline");
        if line.contains("paceline pace") || line.contains("paceline send") {
            let stays_local = line.contains("--sandbox") || line.contains("--upstream http://127.0.0.1");
            assert!(stays_local, "this line would call a real provider: {line}");
        }
        let program = line.split(' ').next().unwrap();
        if ["./test", "bench/run", "fuzz/run", "cargo", "docker", "kubectl", "sudo"].contains(&program) {
            // These programs build for minutes, or need an engine or root, so they are not run.
            assert_project_paths_exist(&line);
            return String::new();
        }
        if line.contains("paceline serve") || line.contains("paceline pace") {
            let shell = self.shell(&format!("exec env {line}"));
            let server = if line.contains("paceline serve") { &mut self.serve } else { &mut self.pace };
            server.start(shell, &line).await;
            return String::new();
        }
        let (code, said) = run(&mut self.shell(&line)).await;
        assert_eq!(code, 0, "{line}\n{said}");
        assert_lacks!(said, "HTTP/1.1 5", "{line}");
        assert_lacks!(said, r#""status":4"#, "{line}");
        said
    }
}

fn assert_project_paths_exist(line: &str) {
    for word in line.split(' ') {
        if ["./", "bench/", "fuzz/", "crates/", "deploy/"].iter().any(|start| word.starts_with(start)) {
            assert!(Path::new(&project_file(word)).exists(), "{word} does not exist: {line}");
        }
    }
}

/// The README says that its 400 sends at once "all get 200, at the number's 80 a second".
fn assert_the_400_sends_were_paced(status_counts: &str, took: Duration) {
    assert_eq!(status_counts.trim(), "400 200", "how many of the README's sends got each status");
    // Even if the first 80 go in a burst, the other 320 need four seconds.
    assert!(took >= Duration::from_secs(4), "400 sends at 80 a second took only {took:?}");
}

#[tokio::test]
async fn every_command_runs() {
    let stores = Stores::start();
    let upstream = Upstream::start().await;
    let mut followed = 0;
    let mut checked_the_400_sends = false;
    for (page, blocks) in blocks("sh") {
        let mut reader = Reader::new(&stores, &upstream);
        for line in blocks.concat().replace("\\\n", "").lines() {
            println!("{}: {line}", page.display());
            let began = Instant::now();
            let said = reader.follow(line).await;
            if page.ends_with("README.md") && line.contains("[1-400]") {
                assert_the_400_sends_were_paced(&said, began.elapsed());
                checked_the_400_sends = true;
            }
            followed += 1;
        }
    }
    assert!(followed >= 25, "the pages have only {followed} commands");
    assert!(checked_the_400_sends, "the README no longer has its 400 sends");
}

#[test]
fn the_code_in_the_manual_is_that_of_the_examples() {
    for (language, file) in
        [("js", "examples/send.mjs"), ("python", "examples/tasks.py"), ("rust", "crates/paceline/README.md")]
    {
        let source = std::fs::read_to_string(project_file(file)).unwrap();
        let quoted: Vec<String> = blocks(language).into_iter().flat_map(|(_, blocks)| blocks).collect();
        assert!(!quoted.is_empty(), "the manual has no {language} block");
        for block in quoted {
            assert_contains!(source, block, "{file}");
        }
    }
}

#[tokio::test]
async fn the_celery_task_sends_once_however_often_it_runs() {
    let upstream = Upstream::start().await;
    upstream.answers([Answer::ok(), Answer::hang_up()]);
    let proxy = Setup::new("pace", PRESET, &upstream.url).start().await;
    let script = "from tasks import send_sms
for order in ['a', 'a', 'b', 'b']:
    print(send_sms.apply([order, '+15550200001', 'Shipped']).get())";
    let mut python = Command::new(project_file("target/tools/python/bin/python"));
    python.current_dir(project_file("examples")).args(["-Bc", script]).env("no_proxy", "*");
    let (code, said) = run(python.envs([("PACELINE_URL", &*proxy.url), ("YCLOUD_API_KEY", KEY)])).await;
    assert_eq!(code, 0, "{said}");
    assert_eq!(said, "sent\nsent\nunknown\nunknown\n");
    assert_eq!(upstream.external_ids(), ["a", "b"]);
}
