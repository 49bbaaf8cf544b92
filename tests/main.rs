//! Tests of the built binary, as people and scripts use it.

mod batch;
mod chats;
mod demo;
mod doctor;
mod drafts;
mod formats;
mod fuzz;
mod harness;
mod input;
mod journal;
mod layers;
mod options;
mod privacy;
mod reference;
mod refusals;
mod remove;
mod run;
mod score;
mod server;
mod spines;
mod state;
mod steering;
mod storage;
mod support;
mod terminal;
mod tokenize;
