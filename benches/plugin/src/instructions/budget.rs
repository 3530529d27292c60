//! The most instructions that each operation may take.

use std::collections::BTreeMap;
use std::path::Path;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

/// Headroom for the differences between compilers, C libraries and processors.
const MARGIN_PERCENT: f64 = 5.0;

#[derive(Debug, Deserialize, Serialize)]
pub(super) struct Budget {
    pub(super) architecture: String,
    instructions_max: BTreeMap<String, u32>,
}

impl Budget {
    pub(super) fn above(counts: &BTreeMap<String, f64>) -> Self {
        let limit = |count: f64| (count * (100.0 + MARGIN_PERCENT) / 100.0).ceil() as u32;
        let limits = counts.iter().map(|(name, &it)| (name.clone(), limit(it)));
        Self {
            architecture: env::consts::ARCH.into(),
            instructions_max: limits.collect(),
        }
    }

    pub(super) fn read(path: &Path) -> Result<Self> {
        let read = || anyhow::Ok(serde_json::from_slice(&fs::read(path)?)?);
        read().with_context(|| format!("cannot read {}", path.display()))
    }

    pub(super) fn write(&self, path: &Path) -> Result<()> {
        let written = fs::write(path, serde_json::to_string_pretty(self)? + "\n");
        written.with_context(|| format!("cannot write {}", path.display()))
    }

    pub(super) fn check(&self, counts: &BTreeMap<String, f64>) -> Result<()> {
        let excess = |(name, &count): (&String, &f64)| match self.instructions_max.get(name) {
            Some(&limit) if count <= limit.into() => None,
            Some(limit) => Some(format!("{name} takes {count:.1}, over its {limit}")),
            None => Some(format!("{name} has no budget")),
        };
        let excesses: Vec<_> = counts.iter().filter_map(excess).collect();
        ensure!(
            excesses.is_empty(),
            "{}. If that is meant, run: make instructions REWRITE=1",
            excesses.join("; ")
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_count_past_the_margin_or_without_a_budget_fails() {
        let counts = |name: &str, count| BTreeMap::from([(name.to_owned(), count)]);
        let budget = Budget::above(&counts("small", 1000.0));
        budget.check(&counts("small", 1050.0)).unwrap();
        for (name, complaint) in [("small", "over its 1050"), ("large", "no budget")] {
            let error = budget.check(&counts(name, 1050.5)).unwrap_err();
            assert!(error.to_string().contains(complaint), "{error}");
        }
    }
}
