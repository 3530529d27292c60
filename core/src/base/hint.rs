//! A hint to the compiler.

/// Marks a branch that the data path rarely takes. Without such marks the compiler assumes that
/// few calls pass a long run of checks, and optimises what follows for size.
pub(crate) fn rarely<T>(value: T) -> T {
    core::hint::cold_path();
    value
}
