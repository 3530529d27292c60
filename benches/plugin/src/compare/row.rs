//! One figure's runs, with their ratio and whether it meets the target.

use anyhow::Result;

use crate::figures::Figure;
use crate::measure::timing::median;

/// A plugin's values, or why it has none.
pub(super) type Runs = Result<Vec<f64>>;

pub(super) struct Row {
    pub(super) figure: &'static Figure,
    /// Our plugin's runs, and then the other plugin's if there is one.
    pub(super) runs: Vec<Runs>,
}

impl Row {
    fn median(&self, plugin: usize) -> Option<f64> {
        Some(median(self.runs.get(plugin)?.as_ref().ok()?.clone()))
    }

    /// Our median divided by the other plugin's.
    pub(super) fn ratio(&self) -> Option<f64> {
        let ratio = self.median(0)? / self.median(1)?;
        (ratio.is_finite() && !self.figure.unit.is_relative()).then_some(ratio)
    }

    pub(super) fn meets_target(&self) -> Option<bool> {
        let judged = match self.figure.unit.is_relative() {
            true => self.median(0),
            false => self.ratio(),
        };
        Some(self.figure.target.is_met_by(judged?))
    }
}
