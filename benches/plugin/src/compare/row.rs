//! One figure's runs, and their ratio.

use anyhow::Result;

use crate::figures::Figure;
use crate::measure::timing::median;

/// A plugin's values, or why it has none.
pub(super) type Runs = Result<Vec<f64>>;

pub(super) struct Row {
    pub(super) figure: &'static Figure,
    /// Our plugin's runs, and then the other plugin's if it has this figure.
    pub(super) runs: Vec<Runs>,
}

impl Row {
    /// The median, over the turns, of our value divided by the other plugin's. A host's speed can
    /// change between turns, and seldom does within one.
    pub(super) fn ratio(&self) -> Option<f64> {
        let [Ok(ours), Ok(others)] = &self.runs[..] else {
            return None;
        };
        let ratio = median(
            ours.iter()
                .zip(others)
                .map(|(ours, other)| ours / other)
                .collect(),
        );
        (ratio.is_finite() && !self.figure.unit.is_relative()).then_some(ratio)
    }
}
