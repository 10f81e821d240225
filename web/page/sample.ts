export const SAMPLE: string[] = [];
