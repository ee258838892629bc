"""Trains a league on Connect Four, unless it already has, and plays you with its main agent."""

import argparse

from game import SETTINGS, connect_four

import flame_rl


def show(board):
    """`board` is [row, column, (yours, theirs)]."""
    for row in board:
        print(" ".join("X" if yours else "O" if theirs else "." for yours, theirs in row))
    print("1 2 3 4 5 6 7")


def ask(legal):
    columns = [str(column + 1) for column, is_open in enumerate(legal) if is_open]
    while (answer := input("Your column: ").strip()) not in columns:
        print(f"Choose one of {', '.join(columns)}.")
    return int(answer) - 1


def play(policy, you_start):
    env = connect_four()
    env.reset()
    you = env.agents[0 if you_start else 1]
    while not env.terminations[you]:
        seen = env.observe(env.agent_selection)
        if env.agent_selection == you:
            show(seen["observation"])
            env.step(ask(seen["action_mask"]))
        else:
            env.step(column := policy.act(seen, deterministic=True))
            print(f"It plays {column + 1}.")
    show(env.observe(you)["observation"])
    print({1: "You win.", 0: "A draw.", -1: "You lose."}[env.rewards[you]])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", default=SETTINGS["steps"], help="more extend the league")
    parser.add_argument("--out", default="runs/connect-four")
    parser.add_argument("--against", default="main", help="any policy in league.json")
    parser.add_argument("--second", action="store_true", help="let it start")
    args = parser.parse_args()

    settings = SETTINGS | {"steps": args.steps}
    flame_rl.train("ppo", connect_four, out=args.out, resume=True, **settings)
    try:
        play(flame_rl.load_policy(args.out, name=args.against), you_start=not args.second)
    except EOFError:
        print()


if __name__ == "__main__":
    main()
