//! Runs a disposable PostgreSQL server. Each server has its own temporary data folder, so tests share no state.

use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command};

use tempfile::TempDir;

use crate::{free_port, output, signal, spawn, wait_until};

/// The id of the user `nobody`, who runs the server when the tests run as root. PostgreSQL refuses to run as root.
const NOBODY: u32 = 65_534;

/// A PostgreSQL server, whose user `paceline` has the password [`Postgres::PASSWORD`].
pub struct Postgres {
    /// The connection URL, including the password.
    pub url: String,
    port: String,
    settings: Vec<String>,
    child: Option<Child>,
    folder: TempDir,
    /// The user to run the server as, if the tests run as root.
    user: Option<u32>,
}

impl Postgres {
    /// The password of the user `paceline`.
    pub const PASSWORD: &str = "pg-pass-71c2";

    /// Starts a server with `settings` such as `ssl=on`, and with `files` in its data folder.
    pub fn start(settings: &[&str], files: &[(&str, &str)]) -> Self {
        let folder = tempfile::tempdir().expect("a temporary folder");
        let port = free_port().to_string();
        let user = folder.path().metadata().is_ok_and(|folder| folder.uid() == 0).then_some(NOBODY);
        chown(&folder, user, user).expect("the folder is ours");
        let url = format!("postgres://paceline:{}@127.0.0.1:{port}/postgres", Self::PASSWORD);
        let settings = settings.iter().map(|setting| format!("--{setting}")).collect();
        let mut server = Self { url, port, settings, child: None, folder, user };
        server.write("password", Self::PASSWORD);
        let options = ["--no-sync", "--username=paceline", "--pwfile=password", "--auth=scram-sha-256", "--no-locale"];
        output(server.program("initdb").args(options).args(["--encoding=UTF8", "data"])).expect("initdb works");
        for (name, text) in files {
            server.write(&format!("data/{name}"), text);
        }
        server.restart();
        server
    }

    /// Writes a file that only the server's user can read.
    fn write(&self, name: &str, text: &str) {
        let path = self.folder.path().join(name);
        std::fs::write(&path, text)
            .and_then(|()| chown(&path, self.user, self.user))
            .and_then(|()| std::fs::set_permissions(&path, PermissionsExt::from_mode(0o600)))
            .expect("the folder is ours");
    }

    /// A command for one of PostgreSQL's programs. Debian installs them outside `PATH`, so its folders are searched
    /// first.
    fn program(&self, name: &str) -> Command {
        let versions = std::fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
        let debian = versions.map(|version| version.path().join("bin")).filter(|bin| bin.join("initdb").exists()).max();
        let mut command = Command::new(debian.unwrap_or_else(PathBuf::new).join(name));
        if let Some(user) = self.user {
            command.uid(user).gid(user);
        }
        command.current_dir(&self.folder);
        command
    }

    /// A path for a test's own file, which is deleted when the server is dropped.
    pub fn scratch_file(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// The id of the server's main process, or `None` if the server is not running.
    pub fn id(&self) -> Option<u32> {
        self.child.as_ref().map(Child::id)
    }

    /// Runs statements with `psql`, and returns its output.
    pub fn sql(&self, statements: &str) -> String {
        self.write("statements.sql", statements);
        let options = ["-XAtq", "--set=ON_ERROR_STOP=1", "--file=statements.sql", &self.url];
        output(self.program("psql").args(options)).expect("the statements work")
    }

    /// Dumps the whole database as SQL.
    pub fn dump(&self) -> String {
        output(self.program("pg_dump").args(["--no-owner", &self.url])).expect("pg_dump works")
    }

    /// Stops the server as a crash would, without a checkpoint or an orderly end to its connections.
    pub fn kill(&mut self) {
        if let Some(mut child) = self.child.take() {
            signal(child.id(), "QUIT");
            _ = child.wait();
        }
    }

    /// Kills the server if it is running, and starts it on the same port.
    pub fn restart(&mut self) {
        self.kill();
        let options = ["-D", "data", "-h", "127.0.0.1", "-k", "", "-p", &self.port];
        self.child = Some(spawn(self.program("postgres").args(options).args(&self.settings)));
        let is_ready = || output(self.program("pg_isready").args(["-h", "127.0.0.1", "-p", &self.port])).is_ok();
        wait_until("PostgreSQL is ready", is_ready);
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        self.kill();
    }
}
