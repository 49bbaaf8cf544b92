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
    let attending = queries.count / if let Mask::Causal { heads } = mask { heads } else { 1 };
    for (index, [keys, values]) in pages.iter().enumerate() {
        let scores = &scores.columns(0..keys.count);
        let is_first = index == 0;
        let multiply = |x, w, y, transposed, accumulate| {
            backend.batched_gemm(BatchedGemm {
                x,
                w: Factor::F32(w),
                y,
                transposed,
                accumulate,
                attending,
                groups: Groups::ONE,
            });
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

/// Attention in which each token, with its rows of `queries`, reads only its row of `chosen` positions. The values are
/// the keys' first columns.
pub fn attend_to_chosen(
    backend: &dyn Backend,
    queries: &Tensor,
    pages: &[Tensor],
    chosen: &Tensor,
    scale: f32,
    context: &Tensor,
) {
    let keys = &backend.tensor(chosen.count * chosen.width, queries.width);
    pages.iter().fold(0, |first, page| {
        backend.take_rows(page, first, chosen, keys);
        first + page.count
    });
    let heads = queries.count / chosen.count;
    let multiply = |x: &Tensor, y: &Tensor, transposed| {
        let [x_step, w_step, y_step] = [heads * x.stride, chosen.width * keys.stride, heads * y.stride];
        let groups = Groups { count: chosen.count, x_step, w_step, y_step };
        let [x, y] = &[x, y].map(|all| all.rows(0..heads));
        backend.batched_gemm(BatchedGemm {
            x,
            w: Factor::F32(keys),
            y,
            transposed,
            accumulate: false,
            attending: 0,
            groups,
        });
    };
    let scores = &backend.tensor(queries.count, chosen.width.next_multiple_of(4)).columns(0..chosen.width);
    let running = &backend.tensor(queries.count, 2);

    multiply(queries, scores, false);
    backend.softmax_page(SoftmaxPage { scores, running, context, heads, visible: chosen.width, is_first: true, scale });
    multiply(scores, context, true);
}
