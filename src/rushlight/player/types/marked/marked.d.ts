// The part of Marked that the chat page uses. Each type of token has only some of these fields.

export interface Token {
  type: string;
  raw: string;
  text: string;
  tokens?: Token[];
  depth: number;
  href: string;
  ordered: boolean;
  start: number;
  items: Token[];
  header: Cell[];
  rows: Cell[][];
}

export interface Cell {
  tokens: Token[];
}

export const Lexer: { lex(text: string, options: { gfm: boolean; breaks: boolean }): Token[] };
