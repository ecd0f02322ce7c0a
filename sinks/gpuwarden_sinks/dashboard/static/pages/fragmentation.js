export async function fragmentation() {}
