//! Tests of the built binary, as people and scripts use it.

mod demo;
mod harness;
mod options;
mod reference;
mod refusals;
mod run;
mod server;
mod spines;
mod storage;
mod support;
mod terminal;
mod tokenize;
