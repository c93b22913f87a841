#![no_main]

rds_fuzz::scripted_target!(cm);
