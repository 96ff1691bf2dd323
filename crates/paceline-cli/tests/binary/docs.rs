//! The manual as a reader uses it: each policy loads, and each page's commands run in order, from an empty folder.

use std::path::{Path, PathBuf};
use std::process::Stdio;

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
    let (setup, mut checked) = (Setup::new("check", "", "sandbox"), 0);
    let manifest = std::fs::read_to_string(project_file("deploy/kubernetes.yml")).unwrap();
    let embedded = manifest.split_once("policy.toml: |\n").unwrap().1.split("---").next().unwrap().to_owned();
    for policy in blocks("toml").into_iter().flat_map(|(_, blocks)| blocks).chain([embedded]) {
        setup.write("policy.toml", &policy);
        let (code, said) = run(command(&setup.path("")).args(["check", "policy.toml"])).await;
        assert_eq!(code, 0, "{policy}: {said}");
        checked += 1;
    }
    assert!(checked > 1, "the pages have policies");
}

/// Someone following one page, with the usual ports moved to free ones.
struct Reader<'s> {
    folder: tempfile::TempDir,
    renamed: Vec<(&'static str, String)>,
    stores: &'s Stores,
    /// The last `serve` and the last `pace`.
    gateways: [Option<Child>; 2],
}

impl Reader<'_> {
    fn shell(&self, line: &str) -> Command {
        let binaries = Path::new(env!("CARGO_BIN_EXE_paceline")).parent().unwrap().display();
        let line = self.renamed.iter().fold(line.to_owned(), |line, (usual, free)| line.replace(usual, free));
        let port = |index: usize| self.renamed[index + 2 * usize::from(line.contains("paceline pace"))].1.clone();
        let mut shell = Command::new("bash");
        shell.current_dir(&self.folder).args(["-eo", "pipefail", "-c", &line]).kill_on_drop(true).stdin(Stdio::null());
        shell
            .env("PATH", format!("{binaries}:{}", std::env::var("PATH").unwrap()))
            .env("no_proxy", "*")
            .env("HOME", self.folder.path());
        shell.envs([("PACELINE_LISTEN", port(0)), ("PACELINE_ADMIN", port(1))]);
        shell.envs([
            ("REDIS_URL", &*self.stores.redis.url),
            ("DATABASE_URL", &self.stores.postgres.url),
            ("SECRET", SECRET),
        ]);
        shell
    }

    async fn follow(&mut self, line: &str) {
        let line = line.split(" # ").next().unwrap().trim().replace("cargo run --release --", "paceline");
        let calls_out = line.contains("paceline pace") || line.contains("paceline send");
        assert!(!calls_out || line.contains("--sandbox") || line.contains("--upstream http://127.0.0.1"), "{line}");
        let program = line.split(' ').next().unwrap();
        if ["./test", "bench/run", "fuzz/run", "cargo", "docker", "kubectl", "sudo"].contains(&program) {
            // These build for minutes, or need an engine or root. What they name in the project must exist.
            let is_path = |word: &&str| {
                ["./", "bench/", "fuzz/", "crates/", "deploy/"].iter().any(|start| word.starts_with(start))
            };
            return assert!(
                line.split(' ').filter(is_path).all(|path| Path::new(&project_file(path)).exists()),
                "{line}"
            );
        }
        let Some(side) = ["paceline serve", "paceline pace"].iter().position(|command| line.contains(command)) else {
            let (code, said) = run(&mut self.shell(&line)).await;
            return assert!(
                code == 0 && !said.contains("HTTP/1.1 5") && !said.contains(r#""status":4"#),
                "{line}\n{said}"
            );
        };
        if let Some(mut earlier) = self.gateways[side].take() {
            earlier.kill().await.unwrap();
        }
        let mut gateway = spawn(self.shell(&format!("exec env {line}")).stdout(Stdio::piped()).stderr(Stdio::null()));
        let mut banner = BufReader::new(gateway.stdout.take().unwrap()).lines();
        while !banner.next_line().await.unwrap().unwrap_or_else(|| panic!("it did not start: {line}")).contains("curl")
        {
        }
        self.gateways[side] = Some(gateway);
    }
}

#[tokio::test]
async fn every_command_runs() {
    let (stores, upstream, mut followed) = (Stores::start(), Upstream::start().await, 0);
    for (page, blocks) in blocks("sh") {
        let mut renamed =
            Vec::from([":8080", ":8081", ":8090", ":8091"].map(|usual| (usual, format!(":{}", free_port()))));
        renamed.push(("http://127.0.0.1:3000", upstream.url.clone()));
        let mut reader =
            Reader { folder: tempfile::tempdir().unwrap(), renamed, stores: &stores, gateways: [None, None] };
        std::os::unix::fs::symlink(project_file("examples"), reader.folder.path().join("examples")).unwrap();
        for line in blocks.concat().replace("\\\n", "").lines() {
            println!("{}: {line}", page.display());
            reader.follow(line).await;
            followed += 1;
        }
    }
    assert!(followed >= 25);
}

#[test]
fn the_code_in_the_manual_is_that_of_the_examples() {
    for (language, file) in
        [("js", "examples/send.mjs"), ("python", "examples/tasks.py"), ("rust", "crates/paceline/README.md")]
    {
        let source = std::fs::read_to_string(project_file(file)).unwrap();
        let quoted: Vec<String> = blocks(language).into_iter().flat_map(|(_, blocks)| blocks).collect();
        assert!(!quoted.is_empty() && quoted.iter().all(|block| source.contains(block)), "{file}");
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
    assert_eq!((code, said.as_str()), (0, "sent\nsent\nunknown\nunknown\n"));
    assert_eq!(upstream.external_ids(), ["a", "b"]);
}
