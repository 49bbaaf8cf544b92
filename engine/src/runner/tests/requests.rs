//! Requests through the whole engine.

use super::*;
use crate::support::deadline::block_on;
use crate::{Engine, Event, Finish, Prompt, Reply, Request};

fn collect(mut reply: Reply) -> (Vec<(u32, u32)>, Finish, usize, crate::Stats) {
    let (mut tokens, mut layers) = (Vec::new(), 0);
    loop {
        match block_on(reply.next()).unwrap() {
            Event::Token(token) | Event::PromptToken(token) => tokens.push((token.id, token.logprob.to_bits())),
            Event::Progress(_) => layers += 1,
            Event::Finished(finish, stats) => return (tokens, finish, layers, stats),
            Event::Piece(_) => {}
        }
    }
}

#[test]
fn requests_that_share_batches_get_what_they_would_alone() {
    let (model, meddler) = open(&support::fixture("k3-tiny"));
    let start = |sequences, sweep_rows| {
        let settings = Settings { device: crate::Device::Cpu, weight_memory: Some(0), ..Settings::default() };
        Engine::start(model.clone(), &Settings { sequences: Some(sequences), sweep_rows, ..settings }).unwrap()
    };
    let requests = Case::all("k3-tiny").into_iter().map(|case| {
        let mut request = Request::new(Prompt::raw(case.prompt));
        (request.max_tokens, request.sampling.temperature) = (Some(6), 1.0);
        request
    });
    let requests: Vec<_> = requests.collect();
    let engine = start(1, None);
    let expected: Vec<_> = requests.iter().map(|request| collect(engine.submit(request.clone()).unwrap()).0).collect();

    meddler.longest_delay.store(2000, Relaxed);
    let engine = start(4, Some(100));
    let mut leaver = engine.submit(Request::new(Prompt::raw(vec![1]))).unwrap();
    let replies: Vec<_> = requests.iter().map(|request| engine.submit(request.clone()).unwrap()).collect();
    while !matches!(block_on(leaver.next()).unwrap(), Event::Progress(at) if at.positions.start == 2 && at.layer == 2) {
    }
    // While this is held no read can begin, so the engine cannot get far ahead of us.
    let stall = meddler.reads.lock().unwrap();
    while leaver.events.try_recv().is_ok() {}
    leaver.cancel();
    drop(stall);
    assert!(matches!(collect(leaver), (_, Finish::Cancelled, 0 | 1, _)), "it must stop within a layer");
    assert_eq!(replies.into_iter().map(|reply| collect(reply).0).collect::<Vec<_>>(), expected);
}

#[test]
fn a_prompts_scores_are_the_bits_that_generating_it_gave() {
    let (model, _) = open(&support::fixture("k3-tiny"));
    let engine = Engine::start(model, &Settings { sweep_rows: Some(9), ..Settings::default() }).unwrap();
    let ask = |tokens: Vec<u32>, max_tokens, scores_prompt| {
        let request = Request {
            max_tokens: Some(max_tokens),
            scores_prompt,
            is_endless: true,
            ..Request::new(Prompt::raw(tokens))
        };
        collect(engine.submit(request).unwrap()).0
    };
    let generated = ask(vec![267], 30, false);
    let text = |len| [267].into_iter().chain(generated.iter().map(|(token, _)| *token)).take(len).collect();
    assert_eq!(ask(text(31), 0, true), generated);
    assert_eq!(ask(text(19), 12, true), generated);
    assert_eq!(ask(text(1), 0, true), []);
}
