//! A small file system, for what happens when a disk is full.

use std::ffi::OsStr;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use tempfile::TempDir;

use crate::{cannot_run, wait_until};

/// A tmpfs in namespaces of its own, so that it takes no root and leaves no mount behind.
pub struct SmallDisk {
    /// Keeps the namespaces alive, until its standard input closes.
    holder: Child,
    mount_point: TempDir,
}

impl SmallDisk {
    /// Mounts one of so many mebibytes.
    pub fn mount(mebibytes: u32) -> Self {
        let mount_point = tempfile::tempdir().expect("a temporary folder");
        let script = format!(r#"mount -t tmpfs -o size={mebibytes}m tmpfs "$0" && : >"$0/mounted" && exec cat"#);
        let mut command = Command::new("unshare");
        command.args(["--map-root-user", "--mount", "sh", "-c", &script]).arg(mount_point.path()).stdin(Stdio::piped());
        let holder = command.spawn().unwrap_or_else(|error| cannot_run(&command, &error));
        let disk = Self { holder, mount_point };
        wait_until("the disk is mounted, which takes user namespaces", || disk.from_outside("mounted").exists());
        disk
    }

    /// Where it is, for a [`SmallDisk::command`].
    pub fn path(&self) -> &Path {
        self.mount_point.path()
    }

    /// A file on it, as any other process can reach it.
    pub fn from_outside(&self, name: &str) -> PathBuf {
        format!("/proc/{}/root{}/{name}", self.holder.id(), self.path().display()).into()
    }

    /// The words that run a program where it can see the disk, in `folder`.
    pub fn prefix(&self, folder: &Path) -> Vec<String> {
        let (target, folder) = (format!("--target={}", self.holder.id()), format!("--wdns={}", folder.display()));
        ["nsenter", &target, "--user", "--mount", "--preserve-credentials", &folder].map(String::from).into()
    }

    /// A program that can see the disk, run in `folder`.
    pub fn command(&self, folder: &Path, program: impl AsRef<OsStr>) -> Command {
        let prefix = self.prefix(folder);
        let mut command = Command::new(&prefix[0]);
        command.args(&prefix[1..]).arg(program);
        command
    }

    /// Takes all the space that is left, as another program's log might.
    pub fn fill(&self) {
        let mut filler = std::fs::File::options().create(true).append(true).open(self.from_outside("filler"));
        let filler = filler.as_mut().expect("an empty file needs no space");
        while filler.write_all(&[0; 4_096]).is_ok() {}
    }

    /// Gives back what [`SmallDisk::fill`] took.
    pub fn free(&self) {
        std::fs::remove_file(self.from_outside("filler")).expect("it was filled");
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        _ = self.holder.kill();
        _ = self.holder.wait();
    }
}
