//! Lists of hosts as Slurm writes them, such as `gpu[01-04,07],rack[1-2]-node3`.

use anyhow::{Context, Result, ensure};

/// The most hosts in a job.
pub(super) const HOSTS_MAX: usize = 4096;

pub(super) fn expand(list: &str) -> Result<Vec<String>> {
    let mut is_in_brackets = false;
    let patterns = list.split(|character: char| {
        is_in_brackets = (is_in_brackets || character == '[') && character != ']';
        !is_in_brackets && (character == ',' || character.is_whitespace())
    });
    let mut hosts = Vec::new();
    for pattern in patterns.filter(|pattern| !pattern.is_empty()) {
        hosts.extend(expand_pattern(pattern)?);
        check_count(hosts.len())?;
    }
    ensure!(!hosts.is_empty(), "it names no host");
    Ok(hosts)
}

/// The last pair of brackets varies fastest.
fn expand_pattern(mut pattern: &str) -> Result<Vec<String>> {
    let mut names = vec![String::new()];
    while let Some((prefix, rest)) = pattern.split_once('[') {
        let (ranges, rest) = rest.split_once(']').context("a [ is not closed")?;
        let numbers = numbers(ranges)?;
        check_count(names.len() * numbers.len())?;
        names = (names.iter())
            .flat_map(|name| numbers.iter().map(move |it| format!("{name}{prefix}{it}")))
            .collect();
        pattern = rest;
    }
    ensure!(!pattern.contains(']'), "a ] closes nothing");
    Ok(names.into_iter().map(|name| name + pattern).collect())
}

/// Each number is padded to the width of its range's first.
fn numbers(ranges: &str) -> Result<Vec<String>> {
    let mut numbers = Vec::new();
    for range in ranges.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let bounds = first.parse::<u64>().ok().zip(last.parse().ok());
        let (low, high) = (bounds.filter(|(low, high)| low <= high))
            .with_context(|| format!("{range:?} is not a range such as 01-16"))?;
        let width = first.len();
        numbers.extend(
            (low..=high)
                .take(HOSTS_MAX + 1)
                .map(|it| format!("{it:0width$}")),
        );
        check_count(numbers.len())?;
    }
    Ok(numbers)
}

fn check_count(hosts: usize) -> Result<()> {
    ensure!(hosts <= HOSTS_MAX, "it names over {HOSTS_MAX} hosts");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_are_read_as_slurm_writes_them() {
        for (list, hosts) in [
            ("a", "a"),
            ("gpu[08-10,012],b c", "gpu08 gpu09 gpu10 gpu012 b c"),
            ("p5-st-p5-[9-10]", "p5-st-p5-9 p5-st-p5-10"),
            ("r[0-1]_b[1,3]", "r0_b1 r0_b3 r1_b1 r1_b3"),
            ("check-[0-1].check", "check-0.check check-1.check"),
        ] {
            assert_eq!(expand(list).unwrap().join(" "), hosts);
        }
    }

    #[test]
    fn a_bad_list_is_refused_with_its_flaw() {
        for (list, flaw) in [
            (" ,", "no host"),
            ("a[1-2", "not closed"),
            ("a1]", "closes nothing"),
            ("a[2-1]", "not a range"),
            ("a[]", "not a range"),
            ("a[0-18446744073709551615]", "over 4096"),
            ("a[1-99][1-99]", "over 4096"),
        ] {
            assert!(
                expand(list).unwrap_err().to_string().contains(flaw),
                "{list}"
            );
        }
    }
}
