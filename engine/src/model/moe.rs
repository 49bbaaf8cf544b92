//! The mixture of experts. In K3 the routed experts work in a narrower, latent space.

use super::mlp::Mlp;
use crate::backend::{Elementwise, Tensor};
use crate::checkpoint::Config;
use crate::error::Result;
use crate::weights::{Executor, ExpertSet, Loader, Matrix, Role, Vector};

pub struct Moe {
    /// With their `gate`.
    experts: ExpertSet,
    shared_experts: Mlp,
    routed_expert_down_proj: Option<Matrix>,
    /// After `routed_expert_norm`.
    routed_expert_up_proj: Option<(Vector, Matrix)>,
}

impl Moe {
    pub fn load(mut from: Loader) -> Result<Self> {
        let config = from.config;
        let Config { hidden_size: hidden, num_experts: count, routed_expert_hidden_size: latent, .. } = *config;
        let gate = from.matrix_as(Role::Router, "gate", count, hidden)?;
        let bias = from.vector(&["gate.e_score_correction_bias"], &[&[count]], count)?;
        let down = latent.map(|latent| from.matrix("routed_expert_down_proj", latent, hidden)).transpose()?;
        let inner = config.moe_intermediate_size * config.num_shared_experts;
        let shared = Mlp::load(from.under("shared_experts"), inner, config.activation())?;
        let up = latent.map(|latent| -> Result<_> {
            Ok((from.norm("routed_expert_norm", latent)?, from.matrix("routed_expert_up_proj", hidden, latent)?))
        });
        Ok(Self {
            routed_expert_down_proj: down,
            shared_experts: shared,
            routed_expert_up_proj: up.transpose()?,
            experts: from.experts(gate, bias)?,
        })
    }

    pub fn forward(&self, ex: &mut Executor, x: &Tensor) -> Result<Tensor> {
        let routing = ex.route(x, self.experts)?; // [tokens, top_k]
        let latent = ex.linears(x, self.routed_expert_down_proj.as_slice())?; // [tokens, latent]
        // [tokens, latent] and [tokens, hidden]
        let [mut routed, shared] = ex.experts(&latent, routing, |ex| self.shared_experts.forward(ex, x))?;
        if let Some((norm, up_proj)) = self.routed_expert_up_proj {
            routed = ex.linear(&ex.norm(&routed, norm), up_proj)?; // [tokens, hidden]
        }
        Ok(ex.elementwise(Elementwise::Add, &routed, &shared))
    }
}
