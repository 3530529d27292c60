//! Fuzzes [`multirail_fuzz::remote_buffers`].
#![cfg_attr(fuzzing, no_main)]

multirail_fuzz::target!(remote_buffers);
