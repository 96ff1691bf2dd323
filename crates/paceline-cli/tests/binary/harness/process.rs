//! Starts the binary as a child process, and talks to its two listeners.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;

use paceline_test_support::SmallDisk;
use reqwest::header::HeaderMap;
use reqwest::{Client, Method, RequestBuilder};
use ring::hmac;
use serde_json::Value;
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};

use super::{KEY, send_signal};

/// The binary, with nothing from the environment that the tests run in.
pub fn command(folder: &Path) -> Command {
    command_under(&[], folder)
}

fn command_under(wrapper: &[String], folder: &Path) -> Command {
    let mut words = wrapper.iter().map(String::as_str).chain([env!("CARGO_BIN_EXE_paceline")]);
    let mut command = Command::new(words.next().unwrap());
    command.args(words);
    command.current_dir(folder).env_clear().kill_on_drop(true).stdin(Stdio::null());
    command
}

/// Runs a command to its end. Returns its exit code, and what it printed on both streams.
pub async fn run(command: &mut Command) -> (i32, String) {
    let output = command.output().await.unwrap();
    (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

/// A folder with a policy, and the way to start a gateway in it.
#[derive(Clone)]
pub struct Setup {
    folder: Arc<TempDir>,
    /// A program that runs the binary, with its arguments.
    wrapper: Vec<String>,
    args: Vec<String>,
    env: Vec<(String, String)>,
}

impl Setup {
    /// `upstream` is a URL on loopback, or `sandbox`.
    pub fn new(subcommand: &str, policy: &str, upstream: &str) -> Self {
        let upstream = if upstream == "sandbox" { "--sandbox".into() } else { format!("--upstream={upstream}") };
        let args = [subcommand, "policy.toml", "--state=state", &upstream].map(String::from).into();
        let setup = Self { folder: tempfile::tempdir().unwrap().into(), wrapper: Vec::new(), args, env: Vec::new() };
        setup.write("policy.toml", policy);
        setup.env("PACELINE_LISTEN", "0").env("PACELINE_ADMIN", "0").env("PACELINE_THREADS", "2")
    }

    pub fn arg(mut self, arg: &str) -> Self {
        self.args.push(arg.into());
        self
    }

    /// Runs the binary under another program, such as `strace`.
    pub fn under(self, wrapper: Vec<String>) -> Self {
        Self { wrapper, ..self }
    }

    /// Keeps the state folder on `disk`.
    pub fn on(mut self, disk: &SmallDisk) -> Self {
        self.args[2] = format!("--state={}/state", disk.path().display());
        let wrapper = disk.prefix(self.folder.path());
        self.under(wrapper)
    }

    pub fn without_policy(mut self) -> Self {
        self.args.remove(1);
        self
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), contents).unwrap();
    }

    pub fn command(&self) -> Command {
        let mut command = command_under(&self.wrapper, self.folder.path());
        command.args(&self.args).envs(self.env.clone());
        command
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.path("log")).unwrap()
    }

    /// Starts the binary, and waits for its banner, which has the addresses of its listeners.
    pub async fn start(&self) -> Paceline {
        let log = std::fs::File::options().create(true).append(true).open(self.path("log")).unwrap();
        let mut child = self.command().stdout(Stdio::piped()).stderr(log).spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        let mut banner = String::new();
        while !banner.contains("curl") {
            banner +=
                &(lines.next_line().await.unwrap().unwrap_or_else(|| panic!("paceline exited: {}", self.log())) + "\n");
        }
        let url_of =
            |label: &str| banner.lines().find_map(|line| Some(line.trim().strip_prefix(label)?.trim().to_owned()));
        let url = url_of("listen").unwrap();
        let admin = url_of("admin").unwrap();
        let client = Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none()).build().unwrap();
        Paceline { child, url, admin, banner, client, setup: self.clone() }
    }
}

/// A running gateway. Dropping it is `kill -9`.
pub struct Paceline {
    child: Child,
    pub url: String,
    pub admin: String,
    pub banner: String,
    pub client: Client,
    pub setup: Setup,
}

impl Paceline {
    pub async fn serve(policy: &str, upstream: &str) -> Self {
        Setup::new("serve", policy, upstream).start().await
    }

    pub fn address(&self) -> SocketAddr {
        self.url.split_once("//").unwrap().1.parse().unwrap()
    }

    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.request_as(KEY, method, path)
    }

    pub fn request_as(&self, key: &str, method: Method, path: &str) -> RequestBuilder {
        self.client.request(method, format!("{}{path}", self.url)).header("x-api-key", key)
    }

    pub fn get(&self, path: &str) -> impl Future<Output = Reply> + use<> {
        Reply::to(self.request(Method::GET, path))
    }

    pub fn post(&self, path: &str, body: &Value) -> impl Future<Output = Reply> + use<> {
        Reply::to(self.request(Method::POST, path).body(body.to_string()))
    }

    /// Queues the messages one after another, and returns their ids.
    pub async fn enqueue_as(&self, key: &str, messages: impl IntoIterator<Item = Value>) -> Vec<String> {
        let mut ids = Vec::new();
        for message in messages {
            let request = self.request_as(key, Method::POST, super::QUEUED).header("prefer", "respond-async");
            let reply = Reply::to(request.body(message.to_string())).await;
            assert!([200, 202].contains(&reply.status), "{reply:?}");
            ids.push(reply.json()["id"].as_str().unwrap().into());
        }
        ids
    }

    pub async fn enqueue(&self, numbers: std::ops::Range<usize>) -> Vec<String> {
        self.enqueue_as(KEY, numbers.map(super::message)).await
    }

    /// Replaces the policy, reloads it, and returns the admin API's reply.
    pub async fn reload(&self, policy: &str) -> Value {
        self.setup.write("policy.toml", policy);
        self.admin(Method::POST, "/api/reload", "").await.json()
    }

    pub async fn admin_get(&self, path: &str) -> Reply {
        Reply::to(self.client.get(format!("{}{path}", self.admin))).await
    }

    /// Posts an event that was signed `age` seconds ago.
    pub async fn webhook(&self, secret: &str, age: u64, event: &Value) -> Reply {
        let time = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() - age;
        let tag =
            hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes()), format!("{time}.{event}").as_bytes());
        let request = self.client.post(format!("{}/_paceline/webhooks", self.url)).body(event.to_string());
        Reply::to(request.header("ycloud-signature", format!("t={time},s={}", hex::encode(tag)))).await
    }

    /// What `paceline queue` prints.
    pub async fn queue(&self, args: &[&str]) -> String {
        run(command(&self.setup.path("")).args(["queue", "--admin", &self.admin]).args(args)).await.1
    }

    /// How many messages are in a state.
    pub async fn count(&self, state: &str) -> usize {
        self.admin_get("/api/queue").await.json()[state].as_u64().unwrap() as usize
    }

    /// The `externalId` of each message in a state.
    pub async fn external_ids(&self, state: &str) -> Vec<String> {
        let mut all = Vec::new();
        let mut before = String::new();
        loop {
            let page = self.admin_get(&format!("/api/queue/messages?state={state}&limit=1000{before}")).await.json();
            all.extend(page["messages"].as_array().unwrap().iter().map(|m| m["externalId"].as_str().unwrap().into()));
            let Some(next) = page["next"].as_str() else { return all };
            before = format!("&before={next}");
        }
    }

    pub async fn admin(&self, method: Method, path: &str, body: &str) -> Reply {
        Reply::to(self.client.request(method, format!("{}{path}", self.admin)).body(body.to_owned())).await
    }

    /// Waits until no message is waiting or being sent.
    pub async fn drained(&self) {
        super::until("the queue is drained", async || {
            let counts = self.admin_get("/api/queue").await.json();
            counts["waiting"] == 0 && counts["sending"] == 0
        })
        .await;
    }

    pub fn id(&self) -> u32 {
        self.child.id().unwrap()
    }

    pub async fn kill(mut self) {
        self.child.kill().await.unwrap();
    }

    pub fn signal(&self, name: &str) {
        send_signal(self.id(), name);
    }

    pub async fn exit_code(&mut self) -> Option<i32> {
        self.child.wait().await.unwrap().code()
    }

    /// Ends the process with a signal, and starts another on the same state folder.
    pub async fn restart(&mut self, signal: &str) {
        self.signal(signal);
        assert_eq!(self.exit_code().await, (signal != "KILL").then_some(0), "the exit code after SIG{signal}");
        *self = self.setup.start().await;
    }
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub text: String,
}

impl Reply {
    pub async fn to(request: RequestBuilder) -> Self {
        let response = request.send().await.unwrap();
        Self {
            status: response.status().as_u16(),
            headers: response.headers().clone(),
            text: response.text().await.unwrap(),
        }
    }

    /// The header's value, or an empty string if the header is absent.
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.text).unwrap_or_else(|_| panic!("not JSON: {self:?}"))
    }
}
