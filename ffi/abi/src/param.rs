//! How NCCL reads the value of a variable.

/// The number that NCCL takes `value` for, or `None` if it keeps its default.
///
/// NCCL calls `strtoll` with base 0, and ignores what follows the digits. So a word is 0, even `true`.
pub fn integer_param(value: &str) -> Option<i64> {
    let signed = value.trim_start_matches([' ', '\t', '\n', '\x0b', '\x0c', '\r']);
    let unsigned = signed.strip_prefix(['+', '-']).unwrap_or(signed);
    let (radix, digits) = match unsigned.as_bytes() {
        [b'0', b'x' | b'X', ..] => (16, &unsigned[2..]),
        [b'0', ..] => (8, unsigned),
        _ => (10, unsigned),
    };
    let sign = if signed.starts_with('-') { -1 } else { 1 };
    let mut digits = digits.chars().map_while(|digit| digit.to_digit(radix));
    let number = digits.try_fold(0_i64, |number, digit| {
        let digit = sign * i64::from(digit);
        number.checked_mul(radix.into())?.checked_add(digit)
    });
    number.filter(|_| !value.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_read_as_strtoll_reads_them() {
        for (value, number) in [
            (" 1\r", 1),
            ("+010", 8),
            ("-0x1F", -31),
            ("09", 0),
            ("0x", 0),
            ("8M", 8),
            ("true", 0),
            ("-9223372036854775808", i64::MIN),
        ] {
            assert_eq!(integer_param(value), Some(number), "{value}");
        }
        assert_eq!(["", "9223372036854775808"].map(integer_param), [None; 2]);
    }
}
