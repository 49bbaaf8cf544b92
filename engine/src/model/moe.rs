//! The mixture of experts. In K3 the routed experts work in a narrower, latent space.

use std::ops::Range;

use super::mlp::Mlp;
use super::{Pass, Routes};
use crate::backend::{Backend, Job, Memory, Pairwise, Rows, Slab};
use crate::checkpoint::Config;
use crate::error::Result;
use crate::weights::{Batch, ExpertSet, Loader, Matrix, Role, Vector};

/// Experts that are ready together run together, up to so many seats: this many, and two for each row.
pub const LEAST_SEATS: usize = 64;

pub struct Moe {
    router: Matrix,
    router_bias: Vector,
    shared: Mlp,
    latent: Option<Latent>,
    experts: ExpertSet,
}

struct Latent {
    down: Matrix,
    norm: Vector,
    up: Matrix,
}

impl Moe {
    pub fn load(mut from: Loader) -> Result<Self> {
        let config = from.config;
        let (hidden, count) = (config.hidden_size, config.num_experts);
        let (router, width) = (from.matrix_as(Role::Router, "gate", count, hidden)?, config.routed_expert_hidden_size);
        let down = width.map(|width| from.matrix("routed_expert_down_proj", width, hidden)).transpose()?;
        Ok(Self {
            router,
            router_bias: from.vector(&["gate.e_score_correction_bias"], &[&[count]], count)?,
            shared: Mlp::load(from.under("shared_experts"), config.moe_intermediate_size * config.num_shared_experts)?,
            latent: match down {
                Some(down) => Some(Latent {
                    down,
                    norm: from.norm("routed_expert_norm", down.outputs)?,
                    up: from.matrix("routed_expert_up_proj", hidden, down.outputs)?,
                }),
                None => None,
            },
            experts: from.experts()?,
        })
    }

    pub fn forward(&self, pass: &mut Pass, x: &Rows, next: Option<&Self>) -> Result<(Rows, Routes)> {
        let next = next.filter(|_| pass.weights.experts.takes_guesses());
        let tables = self.route(pass, x, next)?;
        // What needs no routes fills a wait: on a GPU, for the routes to come back, and anywhere, for the experts.
        let early = (pass.backend.info().memory != Memory::Host).then(|| self.unrouted(pass, x)).transpose()?;
        let (routes, guessed) = tables()?;
        let seating = routes.seat(pass.config.num_experts);
        let wanted = seating.by_expert.iter().enumerate().filter(|(_, seats)| !seats.is_empty());
        let wanted: Vec<_> = wanted.map(|(expert, seats)| (expert, seats.len() as f32 / x.count as f32)).collect();
        let mut delivery = pass.weights.experts.request(self.experts, &wanted);
        if let Some(next) = next {
            pass.weights.experts.guess(next.experts, &guessed.ranked(pass.config.num_experts), &mut delivery);
        }
        let (shared, source) = early.map_or_else(|| self.unrouted(pass, x), Ok)?;
        pass.lap("router, shared experts")?;

        let (backend, config) = (&*pass.backend, &pass.config);
        let seats = backend.rows(seating.scatter.len(), source.width);
        backend.gather(&source, &seating.scatter, &seats);
        pass.weights.experts.deliver(delivery, |Batch { slab, experts }| {
            let mut waiting = experts.iter().map(|&(id, offset)| (offset, seating.by_expert[id].clone())).peekable();
            while waiting.peek().is_some() {
                let mut room = LEAST_SEATS + 2 * x.count;
                let mut fits =
                    |(_, seats): &(_, Range<_>)| room.checked_sub(seats.len()).map(|left| room = left).is_some();
                let together: Vec<_> = std::iter::from_fn(|| waiting.next_if(&mut fits)).collect();
                run_experts(backend, config, &slab, &together, &seats, &seats);
            }
        })?;
        let mut mixed = backend.rows(x.count, source.width);
        backend.gather(&seats, &seating.gather, &mixed);
        pass.lap("routed experts")?;

        if let Some(latent) = &self.latent {
            mixed = pass.linear(&pass.norm(&mixed, latent.norm), latent.up)?;
        }
        let y = pass.pairwise(Pairwise::Add, &mixed, &shared);
        pass.lap("router, shared experts")?;
        Ok((y, routes))
    }

    /// Starts on the routes, and on a guess at the next layer's: the better half of what its router makes of this
    /// layer's input. The function that it returns waits for both.
    fn route(
        &self,
        pass: &mut Pass,
        x: &Rows,
        next: Option<&Self>,
    ) -> Result<impl FnOnce() -> Result<(Routes, Routes)> + use<>> {
        let logits = pass.linear(x, self.router)?;
        let next = next.and_then(|next| Some((pass.linear_if_resident(x, next.router)?, next.router_bias)));
        let Config { num_experts_per_token: chosen, num_experts: experts, routed_scaling_factor: scale, .. } =
            pass.config;
        let (count, guessed) = (x.count, if next.is_some() { chosen.div_ceil(2) } else { 0 });
        let tables = pass.backend.rows(1, 2 * count * (chosen + guessed));
        let table =
            |part: Range<usize>| tables.columns(2 * count * part.start..2 * count * part.end).reshape(2 * part.len());
        pass.backend.route(&logits, pass.vector(self.router_bias), scale, &table(0..chosen));
        if let Some((logits, bias)) = next {
            pass.backend.route(&logits, pass.vector(bias), scale, &table(chosen..chosen + guessed));
        }
        let pending = pass.backend.read_later(&tables);
        Ok(move || {
            let tables = pending()?;
            let (routes, guesses) = tables.split_at(2 * count * chosen);
            Ok((Routes::parse(routes, chosen, experts)?, Routes::parse(guesses, guessed.max(1), experts)?))
        })
    }

    /// The shared experts' output, and the routed experts' input.
    fn unrouted(&self, pass: &mut Pass, x: &Rows) -> Result<(Rows, Rows)> {
        let source = self.latent.as_ref().map_or(Ok(x.clone()), |latent| pass.linear(x, latent.down))?;
        Ok((self.shared.forward(pass, x)?, source))
    }
}

/// Takes each expert, given by its offset in the slab, from its rows of `x` to the same rows of `y`, which may be `x`.
pub fn run_experts(
    backend: &dyn Backend,
    config: &Config,
    slab: &Slab,
    experts: &[(usize, Range<usize>)],
    x: &Rows,
    y: &Rows,
) {
    let (format, width) = (config.expert_format(), config.moe_intermediate_size);
    let [gate, down, up] = [0, 1, 2].map(|matrix| matrix * format.bytes(width * x.width));
    let count = experts.iter().map(|(_, own)| own.len()).sum();
    let (mut inward, mut outward, mut first) = (Vec::new(), Vec::new(), 0);
    for (offset, own) in experts {
        let job = |matrix, x_row, y_row| Job { weights: offset + matrix, x_row, y_row, rows: own.len() };
        inward.extend([job(gate, own.start, first), job(up, own.start, count + first)]);
        outward.push(job(down, first, own.start));
        first += own.len();
    }
    let (both, inner) = (backend.rows(2 * count, width), backend.rows(count, width));
    backend.matmul(x, slab, format, &inward, &both);
    backend.pairwise(config.activation(), &both.rows(0..count), &both.rows(count..2 * count), &inner);
    backend.matmul(&inner, slab, format, &outward, y);
}
