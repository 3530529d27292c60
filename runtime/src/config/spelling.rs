//! Guesses which variable a misspelt name was meant to be.

use strsim::damerau_levenshtein as distance;

/// The last is not ours, but is an easy mistake.
const PREFIXES: [&str; 3] = ["OFI_NCCL_", "MULTIRAIL_", "NCCL_OFI_"];

/// The most slips in a name whose prefix is wrong too. Other programs' variables are further off.
const SLIPS_MAX: usize = 2;

fn stem(name: &str) -> Option<&str> {
    PREFIXES.iter().find_map(|prefix| name.strip_prefix(prefix))
}

pub(super) fn has_our_prefix(name: &str) -> bool {
    stem(name).is_some()
}

/// The nearest of `known`, if it is near enough to have been meant.
pub(super) fn suggest(
    name: &str,
    known: impl Iterator<Item = &'static str>,
) -> Option<&'static str> {
    let name = name.trim().to_ascii_uppercase();
    let slips = |candidate: &'static str| {
        let meant = stem(candidate)?;
        let (slips, most) = match stem(&name) {
            Some(typed) => (slips_between(typed, meant), (meant.len() / 4).max(1)),
            None if name.len().abs_diff(candidate.len()) > SLIPS_MAX => return None,
            None => (distance(&name, candidate), SLIPS_MAX),
        };
        (slips <= most).then_some((slips, candidate))
    };
    known.filter_map(slips).min().map(|(_, name)| name)
}

/// Words in another order, or one left out of several, count as a slip.
fn slips_between(typed: &str, meant: &str) -> usize {
    let (typed_words, meant_words) = (sorted_words(typed), sorted_words(meant));
    let lacks_one = meant_words.len() == typed_words.len() + 1
        && typed_words.len() > 1
        && typed_words.iter().all(|word| meant_words.contains(word));
    let reworded = match lacks_one {
        true => 0,
        false => distance(&typed_words.concat(), &meant_words.concat()),
    };
    distance(typed, meant).min(reworded + 1)
}

fn sorted_words(stem: &str) -> Vec<&str> {
    let mut words: Vec<_> = stem.split('_').collect();
    words.sort_unstable();
    words
}
