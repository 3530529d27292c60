//! Fuzzes [`multirail_fuzz::links`].
#![cfg_attr(fuzzing, no_main)]

multirail_fuzz::target!(links);
