//! Finds out what a run measured, from its output and from its file's name.

use std::fmt::Display;
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use multirail::tuning::{Algorithm, Collective, Protocol};

use super::output::Output;
use crate::tune::cell::Cell;

/// Their rows look like those of the collectives that can be tuned.
const OTHER_TESTS: [&str; 6] = [
    "alltoall",
    "alltoallv",
    "gather",
    "hypercube",
    "scatter",
    "sendrecv",
];

/// The words of a file's name. `all_reduce` and `nvls-tree` are one word each.
pub(super) struct Words(Vec<String>);

impl Words {
    pub(super) fn of(name: &str) -> Self {
        let mut words = Vec::<String>::new();
        for word in name.to_lowercase().split(|it: char| !it.is_alphanumeric()) {
            // A repeat's number may follow a word directly, as in `ring2`.
            let word = match word.starts_with("ll128") {
                true => "ll128",
                false => word.trim_end_matches(|it: char| it.is_ascii_digit()),
            };
            let is_name =
                |it: &str| it.parse::<Collective>().is_ok() || it.parse::<Algorithm>().is_ok();
            match words.last_mut() {
                Some(last) if !word.is_empty() && is_name(&format!("{last}{word}")) => {
                    last.push_str(word)
                }
                _ => words.push(word.into()),
            }
        }
        Self(words)
    }

    fn find<T: FromStr + PartialEq + Display>(&self) -> Result<Option<T>> {
        let mut found = self.0.iter().filter_map(|word| word.parse::<T>().ok());
        let Some(first) = found.next() else {
            return Ok(None);
        };
        match found.find(|other| *other != first) {
            Some(other) => bail!("its name has both {first} and {other}"),
            None => Ok(Some(first)),
        }
    }
}

pub(super) fn collective(
    output: &Output,
    name: &Words,
    assumed: Option<Collective>,
) -> Result<Collective> {
    let Some(program) = &output.program else {
        if let Some(test) = name.0.iter().find(|it| OTHER_TESTS.contains(&it.as_str())) {
            bail!("NCCL asks no tuner about {test}");
        }
        return name.find()?.or(assumed).context(
            "it names no collective. Put that in the file's name, or give it with --assume",
        );
    };
    let program = program.rsplit('/').next().unwrap_or_default();
    let collective = Words::of(program).find()?;
    collective.with_context(|| format!("NCCL asks no tuner about what {program:.40} measures"))
}

/// The cell that was forced, or `None` for a run with the job's default.
pub(super) fn forced(output: &Output, name: &Words) -> Result<Option<Cell>> {
    ensure!(
        !output.has_table && variable(output, "MULTIRAIL_TUNING").is_none(),
        "it followed a table. Unset MULTIRAIL_TUNING for these runs"
    );
    if name.0.iter().any(|word| word == "default") {
        return Ok(None);
    }
    let algorithm = setting::<Algorithm>(output, "NCCL_ALGO", name)?;
    let protocol = setting::<Protocol>(output, "NCCL_PROTO", name)?;
    let (algorithm, protocol) = match (algorithm, protocol) {
        (None, None) => return Ok(None),
        // Plugins set that by themselves.
        (None, Some(Protocol::Simple)) if name.find::<Protocol>()?.is_none() => return Ok(None),
        (Some(algorithm), Some(protocol)) => (algorithm, protocol),
        // The other algorithms have only one protocol.
        (Some(algorithm), None) if !matches!(algorithm, Algorithm::Tree | Algorithm::Ring) => {
            (algorithm, Protocol::Simple)
        }
        _ => bail!("it forces only one of the algorithm and the protocol"),
    };
    Ok(Some(Cell {
        algorithm,
        protocol,
    }))
}

fn variable<'a>(output: &'a Output, name: &str) -> Option<&'a str> {
    Some(output.variables.get(name)?.trim()).filter(|value| !value.is_empty())
}

fn setting<T: FromStr + PartialEq + Display>(
    output: &Output,
    variable_name: &str,
    name: &Words,
) -> Result<Option<T>> {
    let named = name.find::<T>()?;
    let Some(value) = variable(output, variable_name) else {
        return Ok(named);
    };
    let Ok(set) = value.parse::<T>() else {
        bail!(
            "{variable_name}={value:.40} is not a single choice. If jobs have it too, put \"default\" in the file's name"
        );
    };
    match named {
        Some(named) if named != set => {
            bail!("its name says {named}, but it ran with {variable_name}={set}")
        }
        _ => Ok(Some(set)),
    }
}
