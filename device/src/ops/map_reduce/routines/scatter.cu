// Applies updates whose indices are sorted along each line. One thread takes all updates of an element.

enum Combine { REPLACE, ADD, MULTIPLY, MIN, MAX };

// `Params` in scatter.rs has the same layout. The views are the indices, the position of each one's update, the
// updates and the output.
struct Params {
    Lines<4> lines;
    u64 combine, len, extent;
};

extern "C" __global__ void KERNEL(const __grid_constant__ Params p) {
    wait_for_predecessors();
    for (u64 index = first_index(); index < p.lines.count * p.len; index += index_step()) {
        // Neighbouring threads take the updates that are neighbours in memory.
        u64 rest = index;
        const bool along_lines = p.lines.steps[2] == 1;
        const u64 inner = divide(rest, along_lines ? p.len : p.lines.count);
        const u64 line = along_lines ? rest : inner, first = along_lines ? inner : rest;
        const Line<u64> indices = p.lines.at<u64>(0, line), positions = p.lines.at<u64>(1, line);
        const Line<T> updates = p.lines.at<T>(2, line);
        const u64 target = indices[first];
        if (target >= p.extent) continue;
        T &output = p.lines.at<T>(3, line)[target];
        if (p.combine == REPLACE) {
            if (first + 1 == p.len || indices[first + 1] != target) output = updates[positions[first]];
            continue;
        }
        if (first > 0 && indices[first - 1] == target) continue;
        Exact<T>::Type result = output.get();
        for (u64 i = first; i < p.len && indices[i] == target; i++) {
            const Exact<T>::Type next = updates[positions[i]].get();
            if (p.combine == ADD) result = (Total)result + next;
            else if (p.combine == MULTIPLY) result = (Total)result * next;
            else if (next != next || (p.combine == MIN ? next < result : next > result)) result = next;
        }
        output.set(result);
    }
}
