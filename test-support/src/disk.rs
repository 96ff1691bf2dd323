//! A small file system, for testing how paceline behaves when its disk is full.

use std::ffi::OsStr;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use tempfile::TempDir;

use crate::{cannot_run, wait_until};

/// A tmpfs in its own user and mount namespaces, so that it needs no root privileges and leaves no mount behind.
pub struct SmallDisk {
    /// The process that keeps the namespaces alive. It exits when its standard input closes.
    holder: Child,
    mount_point: TempDir,
}

impl SmallDisk {
    /// Mounts a disk of the given size.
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

    /// The mount point, which is valid only inside a [`SmallDisk::command`].
    pub fn path(&self) -> &Path {
        self.mount_point.path()
    }

    /// The path by which a process outside the namespaces can reach a file on the disk.
    pub fn from_outside(&self, name: &str) -> PathBuf {
        format!("/proc/{}/root{}/{name}", self.holder.id(), self.path().display()).into()
    }

    /// The `nsenter` command line to put before a program, so that the program sees the disk and runs in `folder`.
    pub fn prefix(&self, folder: &Path) -> Vec<String> {
        let target = format!("--target={}", self.holder.id());
        let folder = format!("--wdns={}", folder.display());
        ["nsenter", &target, "--user", "--mount", "--preserve-credentials", &folder].map(String::from).into()
    }

    /// A command for a program that sees the disk and runs in `folder`.
    pub fn command(&self, folder: &Path, program: impl AsRef<OsStr>) -> Command {
        let prefix = self.prefix(folder);
        let mut command = Command::new(&prefix[0]);
        command.args(&prefix[1..]).arg(program);
        command
    }

    /// Uses up all the remaining space, as another program's log might.
    pub fn fill(&self) {
        let mut filler = std::fs::File::options().create(true).append(true).open(self.from_outside("filler"));
        let filler = filler.as_mut().expect("an empty file needs no space");
        while filler.write_all(&[0; 4_096]).is_ok() {}
    }

    /// Releases the space that [`SmallDisk::fill`] took.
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
