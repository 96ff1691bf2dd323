//! PostgreSQL, with a data folder of its own.

use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command};

use tempfile::TempDir;

use crate::{free_port, output, signal, spawn, wait_until};

/// PostgreSQL refuses to run as root.
const NOBODY: u32 = 65_534;

/// One server. Its user `paceline` has the password [`Postgres::PASSWORD`].
pub struct Postgres {
    /// Its URL, with the password.
    pub url: String,
    port: String,
    settings: Vec<String>,
    child: Option<Child>,
    folder: TempDir,
    /// Who runs it, if the tests run as root.
    user: Option<u32>,
}

impl Postgres {
    /// The password in its URL.
    pub const PASSWORD: &str = "pg-pass-71c2";

    /// Starts a server with `settings` such as `ssl=on`, and with `files` in its data folder.
    pub fn start(settings: &[&str], files: &[(&str, &str)]) -> Self {
        let (folder, port) = (tempfile::tempdir().expect("a temporary folder"), free_port().to_string());
        let user = folder.path().metadata().is_ok_and(|folder| folder.uid() == 0).then_some(NOBODY);
        chown(&folder, user, user).expect("the folder is ours");
        let url = format!("postgres://paceline:{}@127.0.0.1:{port}/postgres", Self::PASSWORD);
        let settings = settings.iter().map(|setting| format!("--{setting}")).collect();
        let mut server = Self { url, port, settings, child: None, folder, user };
        server.write("password", Self::PASSWORD);
        let options = ["--no-sync", "--username=paceline", "--pwfile=password", "--auth=scram-sha-256", "--no-locale"];
        output(server.program("initdb").args(options).args(["--encoding=UTF8", "data"])).expect("initdb works");
        files.iter().for_each(|(name, text)| server.write(&format!("data/{name}"), text));
        server.restart();
        server
    }

    fn write(&self, name: &str, text: &str) {
        let path = self.folder.path().join(name);
        std::fs::write(&path, text)
            .and_then(|()| chown(&path, self.user, self.user))
            .and_then(|()| std::fs::set_permissions(&path, PermissionsExt::from_mode(0o600)))
            .expect("the folder is ours");
    }

    /// Debian keeps the server's programs off the path.
    fn program(&self, name: &str) -> Command {
        let versions = std::fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
        let debian = versions.map(|version| version.path().join("bin")).filter(|bin| bin.join("initdb").exists()).max();
        let mut command = Command::new(debian.unwrap_or_else(PathBuf::new).join(name));
        self.user.map(|user| command.uid(user).gid(user));
        command.current_dir(&self.folder);
        command
    }

    /// A path for a test's own file, which goes when the server does.
    pub fn scratch_file(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Its first process, while it runs.
    pub fn id(&self) -> Option<u32> {
        self.child.as_ref().map(Child::id)
    }

    /// What `psql` prints for some statements.
    pub fn sql(&self, statements: &str) -> String {
        self.write("statements.sql", statements);
        let options = ["-XAtq", "--set=ON_ERROR_STOP=1", "--file=statements.sql", &self.url];
        output(self.program("psql").args(options)).expect("the statements work")
    }

    /// All that the database holds, as SQL.
    pub fn dump(&self) -> String {
        output(self.program("pg_dump").args(["--no-owner", &self.url])).expect("pg_dump works")
    }

    /// Ends it as a crash would: with no checkpoint, and no goodbye to its clients.
    pub fn kill(&mut self) {
        if let Some(mut child) = self.child.take() {
            signal(child.id(), "QUIT");
            _ = child.wait();
        }
    }

    /// Kills it if it runs, and starts it on the same port.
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
