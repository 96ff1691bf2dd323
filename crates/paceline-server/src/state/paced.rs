//! The pacer's long limits and pauses, in a journal that is written afresh when it has outgrown them.

use std::fs::File;
use std::io;
use std::path::PathBuf;

use ahash::HashMap;
use anyhow::{Context, Result, anyhow};
use paceline_core::schedule::SavedScope;
use paceline_core::time::Now;

use super::journal::{Reader, Writer, outgrown_at};
use super::{Folder, rename_durably};
use crate::node::Node;

/// Version 1 had all of a sliding window in each entry, which reads the same.
const VERSION: u32 = 2;

pub(super) struct PacedFile {
    path: PathBuf,
    /// And the length at which it is written afresh. `None` before the first change, and after a failed write.
    journal: Option<(Writer, u64)>,
    /// Whether there are changes that the file lacks.
    is_behind: bool,
}

impl PacedFile {
    pub fn open(folder: &Folder, node: &Node) -> Result<Self> {
        let (path, policy) = (folder.file("paced"), node.policy.load());
        let load = |file| {
            let (mut journal, mut latest) = (Reader::open(file, VERSION)?, HashMap::default());
            while let Some(frame) = journal.next()? {
                let (then, scopes): (Now, Vec<SavedScope>) =
                    postcard::from_bytes(&frame).map_err(|e| anyhow!("is damaged: {e}"))?;
                for mut scope in scopes {
                    if let Some((_, earlier)) = latest.remove(&scope.name()) {
                        scope = scope.after(earlier);
                    }
                    latest.insert(scope.name(), (then, scope));
                }
            }
            let plans = node.engine.plans.read();
            for (then, scope) in latest.into_values() {
                node.engine.turns.with(|scheduler, now| scheduler.restore(scope, &policy, &plans, then, now));
            }
            anyhow::Ok(())
        };
        match File::open(&path) {
            Ok(file) => load(file).map_err(|fault| super::untouched(&path, &fault))?,
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => return Err(error).with_context(|| format!("cannot read the state file {}", path.display())),
        }
        Ok(Self { path, journal: None, is_behind: false })
    }

    pub fn save(&mut self, node: &Node) -> io::Result<()> {
        let changes: Vec<_> = batches(node, false).collect();
        self.is_behind |= !changes.is_empty();
        if !self.is_behind {
            return Ok(());
        }
        self.journal = Some(match self.journal.take().filter(|(journal, limit)| journal.length() < *limit) {
            Some((journal, limit)) => (write(journal, changes.into_iter(), node)?, limit),
            None => {
                let new = self.path.with_extension("new");
                let journal = write(Writer::create(&new, VERSION)?, batches(node, true), node)?;
                rename_durably(&new, &self.path)?;
                let limit = outgrown_at(journal.length());
                (journal, limit)
            }
        });
        self.is_behind = false;
        Ok(())
    }
}

fn batches(node: &Node, everything: bool) -> impl Iterator<Item = Vec<SavedScope>> {
    let batch = move |batch| node.engine.turns.with(|scheduler, now| scheduler.save(batch, everything, now));
    (0..).map_while(batch).filter(|scopes| !scopes.is_empty())
}

fn write(mut journal: Writer, batches: impl Iterator<Item = Vec<SavedScope>>, node: &Node) -> io::Result<Writer> {
    for scopes in batches {
        journal.append(&postcard::to_stdvec(&(node.engine.now(), scopes)).map_err(io::Error::other)?)?;
    }
    journal.commit(node.engine.now().wall).map(|()| journal)
}
