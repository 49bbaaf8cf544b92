use super::{Backend, BatchedGemm, Factor, Groups, SoftmaxPage, Tensor};

/// Which positions a query attends to.
#[derive(Clone, Copy)]
pub enum Mask {
    All,
    /// The queries belong to the last positions of the last page, each has this many rows, and none sees a later one.
    Causal {
        heads: usize,
    },
}

/// Attention to pages of keys and their values. The pages are merged in order, so no matrix of queries by all
/// positions exists, and a query's bits depend only on where the pages begin.
pub fn attend(
    backend: &dyn Backend,
    queries: &Tensor,
    pages: &[[Tensor; 2]],
    mask: Mask,
    scale: f32,
    context: &Tensor,
) {
    let longest = pages.iter().map(|[keys, _]| keys.count).max().unwrap_or(0);
    let scores = backend.tensor(queries.count, longest.next_multiple_of(4));
    let running = &backend.tensor(queries.count, 2);
    for (index, [keys, values]) in pages.iter().enumerate() {
        let scores = &scores.columns(0..keys.count);
        let is_first = index == 0;
        let multiply = |x, w, y, transposed, accumulate| {
            backend.batched_gemm(BatchedGemm { x, w: Factor::F32(w), y, transposed, accumulate, groups: Groups::ONE });
        };
        let (heads, visible) = match mask {
            Mask::Causal { heads } if index + 1 == pages.len() => (heads, keys.count + 1 - queries.count / heads),
            _ => (1, keys.count),
        };

        multiply(queries, keys, scores, false, false);
        backend.softmax_page(SoftmaxPage { scores, running, context, heads, visible, is_first, scale });
        multiply(scores, values, context, true, !is_first);
    }
}
