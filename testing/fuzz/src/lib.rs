//! The body of each fuzz target, which the seeded tests share.
//!
//! Each garbles something genuine, so that it needs no corpus and little knowledge of layouts. Each
//! panics if a promise is broken.

mod addresses;
mod edit;
mod flow;
mod forgery;
mod handles;
mod links;
mod messages;
mod remote_buffers;
mod world;

use arbitrary::{Arbitrary, Unstructured};

pub use self::addresses::addresses;
pub use self::handles::handles;
pub use self::links::links;
pub use self::messages::messages;
pub use self::remote_buffers::remote_buffers;

/// How far an input got. The tests require every outcome, to notice a target whose inputs no longer
/// get past the parser.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Outcome {
    /// Nothing forged got past the parser.
    Unread,
    /// It was read, and led to an error.
    Failed,
    /// It was read, and all went on working.
    Worked,
}

fn decode<'a, T: Arbitrary<'a>>(input: &'a [u8]) -> T {
    T::arbitrary_take_rest(Unstructured::new(input)).expect("any bytes make an input")
}

/// Makes a program of a body: libFuzzer's under `cargo fuzz`, and otherwise one that replays files.
#[macro_export]
macro_rules! target {
    ($body:ident) => {
        #[cfg(fuzzing)]
        libfuzzer_sys::fuzz_target!(|input: &[u8]| {
            $crate::$body(input);
        });

        #[cfg(not(fuzzing))]
        fn main() -> std::io::Result<()> {
            for path in std::env::args_os().skip(1) {
                let outcome = $crate::$body(&std::fs::read(&path)?);
                println!("{}: {outcome:?}", path.display());
            }
            Ok(())
        }
    };
}
