//! Fuzzes [`multirail_fuzz::addresses`].
#![cfg_attr(fuzzing, no_main)]

multirail_fuzz::target!(addresses);
