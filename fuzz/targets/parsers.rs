#![no_main]

rds_fuzz::target!(parsers);
