//! Fuzzes [`multirail_fuzz::messages`].
#![cfg_attr(fuzzing, no_main)]

multirail_fuzz::target!(messages);
