//! Fuzzes [`multirail_fuzz::handles`].
#![cfg_attr(fuzzing, no_main)]

multirail_fuzz::target!(handles);
