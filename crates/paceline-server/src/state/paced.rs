//! The pacer's long limits and pauses, in a journal that is written afresh when they change.

use std::fs::File;
use std::io;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};
use paceline_core::schedule::SavedScope;
use paceline_core::time::Now;

use super::journal::{Reader, Writer};
use super::{Folder, rename_durably};
use crate::node::Node;

pub(super) struct PacedFile {
    path: PathBuf,
    on_disk: Vec<SavedScope>,
}

impl PacedFile {
    pub fn open(folder: &Folder, node: &Node) -> Result<Self> {
        let (path, policy) = (folder.file("paced"), node.policy.load());
        let load = |file| {
            let mut journal = Reader::open(file)?;
            while let Some(frame) = journal.next()? {
                let (then, scopes): (Now, Vec<SavedScope>) =
                    postcard::from_bytes(&frame).map_err(|e| anyhow!("is damaged: {e}"))?;
                node.turns.with(|scheduler, now| {
                    scopes.into_iter().for_each(|scope| scheduler.restore(scope, &policy, then, now))
                });
            }
            anyhow::Ok(())
        };
        match File::open(&path) {
            Ok(file) => load(file).map_err(|fault| super::untouched(&path, &fault))?,
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => return Err(error).with_context(|| format!("cannot read the state file {}", path.display())),
        }
        Ok(Self { on_disk: scopes(node), path })
    }

    pub fn save(&mut self, node: &Node) -> io::Result<()> {
        let (scopes, now, new) = (scopes(node), node.turns.now(), self.path.with_extension("new"));
        if scopes != self.on_disk {
            let mut journal = Writer::create(&new)?;
            journal.append(&postcard::to_stdvec(&(now, &scopes)).map_err(io::Error::other)?)?;
            journal.commit(now.wall)?;
            rename_durably(&new, &self.path)?;
            self.on_disk = scopes;
        }
        Ok(())
    }
}

fn scopes(node: &Node) -> Vec<SavedScope> {
    (0..).map_while(|batch| node.turns.with(|scheduler, now| scheduler.save(batch, now))).flatten().collect()
}
