//! The routed half of a mixture of experts: choosing them, fetching them ahead, and running them as they arrive.

use std::ops::Range;

use super::experts::{ExpertGroup, PendingExperts};
use super::plan::WIDE_BATCH;
use super::routes::Permutation;
use super::streamer::room_for;
use super::{Executor, ExpertSet, Routes};
use crate::backend::{Backend, Job, Memory, Pending, Tensor, WeightBuffer};
use crate::checkpoint::Config;
use crate::cluster::Message;
use crate::error::Result;

/// Experts that are ready together run together, on up to so many permuted tokens: this many, and that many for each token.
pub const LEAST_GROUP_TOKENS: usize = 128;
pub const GROUP_TOKENS_EACH: usize = 4;

/// The parts of a profile.
const SHARED: &str = "router, shared experts";
const ROUTED: &str = "routed experts";

pub enum Routing {
    /// On its way back from the device.
    Reading(Choices),
    Requested(Box<Requested>),
    /// It stays on the device.
    Unread(ExpertSet, Tensor),
}

/// This layer's top-k, and then the top `predicted` that the next layer's gate makes of the same input.
pub struct Choices {
    set: ExpertSet,
    tokens: usize,
    predicted: usize,
    tables: Pending,
}

pub struct Requested {
    routes: Routes,
    permutation: Permutation,
    experts: PendingExperts,
}

impl Executor {
    /// Chooses each token's experts. A GPU's choices are waited for only in [`experts`](Self::experts).
    pub fn route(&mut self, x: &Tensor, set: ExpertSet) -> Result<Routing> {
        if let Some(route) = self.unread_routes.as_ref().map(|all| all.rows(set.0..set.0 + 1)) {
            let (gate, bias) = self.catalog.gates[set.0];
            let logits = self.linear(x, gate)?;
            self.backend.route(&logits, self.vector(bias), self.config.routed_scaling_factor, &route);
            return Ok(Routing::Unread(set, route));
        }
        let choices = self.choose(x, set)?;
        Ok(match self.backend.info().memory {
            Memory::Host => Routing::Requested(self.request(choices)?.into()),
            _ => Routing::Reading(choices),
        })
    }

    /// Each token's weighted sum of its experts' outputs, and what the `shared` ones give. Those fill a wait: for the
    /// choices if no expert need be fetched, and otherwise for the next experts, once the first have freed their staging.
    pub fn experts(
        &mut self,
        x: &Tensor,
        routing: Routing,
        shared: impl Fn(&mut Self) -> Result<Tensor>,
    ) -> Result<[Tensor; 2]> {
        let early = self.experts.all_stay.then(|| shared(self)).transpose()?;
        let Requested { routes, permutation, mut experts } = match routing {
            Routing::Reading(choices) => self.request(choices)?,
            Routing::Requested(requested) => *requested,
            Routing::Unread(set, route) => {
                self.end_span(SHARED)?;
                let y = self.run_resident(x, set, &route);
                return self.end_span(ROUTED).map(|()| [y, early.expect("all the experts are resident")]);
            }
        };
        self.end_span(SHARED)?;

        let mut awaited = self.send_input(x, &permutation)?;
        let permuted = permutation.apply(&*self.backend, x); // [tokens * top_k, latent]
        let mut run = |ex: &mut Self, waits| {
            ex.run(x, &permutation, &permuted, &mut experts, waits, |_| awaited.take_in(&permuted, false))
        };
        let shared = early.map(Ok).unwrap_or_else(|| {
            run(self, false)?;
            self.end_span(ROUTED)?;
            shared(self).and_then(|y| self.end_span(SHARED).map(|()| y))
        })?;
        run(self, true)?;
        awaited.take_in(&permuted, true)?;
        let y = self.backend.tensor(x.count, x.width);
        self.backend.gather(&permuted, &permutation.gather, &y);
        self.routes = Some(routes);
        self.end_span(ROUTED).map(|()| [y, shared])
    }

    /// Replaces the `permuted` rows of `x` by the pending experts' outputs, or unless it `waits`, by those of the ones
    /// that have come. `on_done` hears of them as they do.
    pub(super) fn run(
        &mut self,
        x: &Tensor,
        permutation: &Permutation,
        permuted: &Tensor,
        experts: &mut PendingExperts,
        waits: bool,
        mut on_done: impl FnMut(&[(usize, Range<usize>)]) -> Result<()>,
    ) -> Result<()> {
        let Self { backend, config, streamer, .. } = self;
        let mut on_the_cpu = None;
        self.experts.for_each_group(experts, waits, |ExpertGroup { buffer, experts }| {
            let experts: Vec<_> = experts.iter().map(|&(id, at)| (at, permutation.by_expert[id].clone())).collect();
            let Some(helper) = streamer.helper.as_ref().filter(|_| buffer.host.is_some()) else {
                run_in_parts(&**backend, config, &buffer, &experts, permuted, x.count);
                return on_done(&experts).map(|()| true);
            };
            if on_the_cpu.is_none() {
                on_the_cpu = helper.fetch(&**backend, x)?.map(|x| helper.permute(&x, permutation));
            }
            let Some(own) = &on_the_cpu else { return Ok(false) };
            let Some(outputs) = helper.experts(config, &buffer, &experts, own, x.count)? else { return Ok(false) };
            experts.iter().zip(outputs).for_each(|((_, rows), y)| backend.write(&y, &permuted.rows(rows.clone())));
            on_done(&experts).map(|()| true)
        })
    }

    fn choose(&mut self, x: &Tensor, set: ExpertSet) -> Result<Choices> {
        let Config { num_experts_per_token: top_k, routed_scaling_factor: scale, .. } = self.config;
        let (gate, bias) = self.catalog.gates[set.0];
        let logits = self.linear(x, gate)?;
        let next = self.catalog.gates.get(set.0 + 1).filter(|_| self.experts.prefetches());
        let next = next.and_then(|&(gate, bias)| Some((self.linear_if_resident(x, gate)?, bias)));
        let predicted = if next.is_some() { top_k.div_ceil(2) } else { 0 };
        let tables = self.backend.tensor(1, 2 * x.count * (top_k + predicted));
        let table = |k: Range<usize>| tables.columns(2 * x.count * k.start..2 * x.count * k.end).reshape(2 * k.len());
        self.backend.route(&logits, self.vector(bias), scale, &table(0..top_k));
        if let Some((logits, bias)) = next {
            self.backend.route(&logits, self.vector(bias), scale, &table(top_k..top_k + predicted));
        }
        Ok(Choices { set, tokens: x.count, predicted, tables: self.backend.read_later(&tables) })
    }

    /// Starts reading the chosen experts, and after them the predicted ones.
    fn request(&mut self, Choices { set, tokens, predicted, tables }: Choices) -> Result<Requested> {
        let Config { num_experts_per_token: top_k, num_experts: count, .. } = self.config;
        // The device gets on with what is recorded while we wait.
        self.backend.fence();
        let tables = tables()?;
        let (chosen, next) = tables.split_at(2 * tokens * top_k);
        let routes = Routes::parse(chosen, top_k, count)?;
        let predicted = Routes::parse(next, predicted.max(1), count)?.ranked(count);
        if let Some(peers) = &self.peers {
            peers.send_to_all(&Message::Experts {
                set: set.0,
                chosen: routes.ids.clone(),
                predicted: predicted.clone(),
            });
        }
        let permutation = routes.permutation(count);
        let experts = self.request_own(set, &permutation, predicted);
        Ok(Requested { routes, permutation, experts })
    }

    pub(super) fn request_own(
        &mut self,
        set: ExpertSet,
        permutation: &Permutation,
        mut predicted: Vec<(usize, usize)>,
    ) -> PendingExperts {
        let tokens = permutation.scatter.len() / self.catalog.top_k;
        // A narrow batch ends the loan for the rest of the sweep, or a reply that takes turns would read it all each token.
        let is_lending = tokens >= WIDE_BATCH && (set.0 == 0 || self.spine.is_lending);
        if let Some(areas) = self.spine.lend(is_lending, room_for(self.catalog.expert_bytes)) {
            self.experts.set_borrowed_staging(areas);
        }
        let wanted =
            permutation.by_expert.iter().enumerate().filter(|(id, rows)| !rows.is_empty() && self.catalog.owns(*id));
        let wanted: Vec<_> = wanted.map(|(expert, rows)| (expert, rows.len() as f32 / tokens as f32)).collect();
        let mut experts = self.experts.request(set, &wanted, tokens);
        if !predicted.is_empty() && self.experts.prefetches() {
            predicted.retain(|(expert, _)| self.catalog.owns(*expert));
            self.experts.prefetch(ExpertSet(set.0 + 1), &predicted, &mut experts);
        }
        experts
    }
}

/// In place, and in no more memory than a batch of so many tokens has for it.
fn run_in_parts(
    backend: &dyn Backend,
    config: &Config,
    buffer: &WeightBuffer,
    experts: &[(usize, Range<usize>)],
    permuted: &Tensor,
    tokens: usize,
) {
    let mut waiting = experts.iter().cloned().peekable();
    while waiting.peek().is_some() {
        let mut room = LEAST_GROUP_TOKENS + GROUP_TOKENS_EACH * tokens;
        let mut fits = |(_, rows): &(_, Range<_>)| room.checked_sub(rows.len()).map(|left| room = left).is_some();
        let together: Vec<_> = std::iter::from_fn(|| waiting.next_if(&mut fits)).collect();
        run_experts(backend, config, buffer, &together, permuted, permuted);
    }
}

/// Takes each expert, given by its offset, from its rows of `x` to the same rows of `y`, which may be `x`. Returns their
/// activations.
pub fn run_experts(
    backend: &dyn Backend,
    config: &Config,
    buffer: &WeightBuffer,
    experts: &[(usize, Range<usize>)],
    x: &Tensor,
    y: &Tensor,
) -> Tensor {
    let format = config.expert_format();
    let width = config.moe_intermediate_size;
    let [w1, w2, w3] = [0, 1, 2].map(|matrix| matrix * format.bytes(width * x.width));
    let count = experts.iter().map(|(_, own)| own.len()).sum();
    let [mut inward, mut outward] = [Vec::new(), Vec::new()];
    let mut first = 0;
    for (offset, own) in experts {
        let job = |matrix, x_row, y_row| Job { weights: offset + matrix, x_row, y_row, rows: own.len() };
        inward.extend([job(w1, own.start, first), job(w3, own.start, count + first)]);
        outward.push(job(w2, first, own.start));
        first += own.len();
    }
    let gate_and_up = backend.tensor(2 * count, width);
    let inner = backend.tensor(count, width);
    backend.matmul(x, buffer, format, &inward, &gate_and_up);
    backend.elementwise(config.activation(), &gate_and_up.rows(0..count), &gate_and_up.rows(count..2 * count), &inner);
    backend.matmul(&inner, buffer, format, &outward, y);
    inner
}
