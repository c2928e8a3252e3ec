/*
 * The rules for blinders, sending again and closing a key, against a server that asks anything in
 * any order. Four nodes each hold one update of one round, and any of them can be a blinder.
 *
 * By default all blinders are honest. With PINS, every node pins node 0, the others answer
 * anything, and the server may end node 0's session, and the workers', at any time.
 *
 * Sets of nodes are bit masks. Define one of the NO_... names to take that rule out.
 */

#define NODES 4
#define MIN_COHORT 3
#define ATTEMPTS 2
#define ALL 15
#define bit(n) (1 << (n))
#define size(set) (((set) & 1) + ((set) >> 1 & 1) + ((set) >> 2 & 1) + ((set) >> 3 & 1))

#ifndef CLOSING

byte blinders[ATTEMPTS];    /* of each attempt */
byte uploaded[ATTEMPTS];    /* the nodes that sent their update under it */
byte intact[ATTEMPTS];      /* its blinders that still have the secret that it names */
byte kept;                  /* the blinders that both attempts name with the same secret */
byte answered[NODES];       /* a blinder's record: the question that it answered, or 0 */
byte answers[ATTEMPTS * 16];/* what the server holds: by attempt and cohort, who has answered */
byte opened;                /* the first cohort whose sum the server has */
byte lost;                  /* 1 while node 0 has a second secret to come, and 2 after */
bool workers_ended;         /* their records of sending are gone, and so are their updates */
byte checked;               /* a question whose secret node 0 has checked, and yet to record */

#define question(a, cohort) ((a) * 16 + (cohort))

inline pick_attempt(a) { if :: a = 0 :: a = 1 fi }
inline pick_node(n) { if :: n = 0 :: n = 1 :: n = 2 :: n = 3 fi }

active proctype server() {
    byte a, n, cohort;

    /* Nodes are alike, so the first attempt's blinders may as well be the first nodes. */
    if :: blinders[0] = 1 :: blinders[0] = 3 :: blinders[0] = 7 fi;
    select(n : 1 .. ALL);
#ifdef PINS
    n = n | 1;
#endif
    atomic { blinders[1] = n; n = 0; intact[0] = blinders[0]; intact[1] = blinders[1];
             kept = blinders[0] & blinders[1] };
    /* A blinder may have lost its secret, and issued a new one for the second attempt. */
    if
    :: skip
    :: atomic { kept & 1 -> kept = kept & 14; intact[1] = intact[1] & 14; lost = 1 }
    fi;

end:
    do
    :: atomic {    /* Ask a node for its update. */
        pick_attempt(a); pick_node(n);
        if
#ifndef NO_END_OF_UPDATE
        :: workers_ended
#endif
#if defined(PINS) && !defined(NO_PINNED_SECRET)
        :: !workers_ended && (uploaded[1 - a] & bit(n)) && !(kept & 1)
#endif
#ifndef NO_KEPT_BLINDER
#ifdef NO_SAME_SECRET
        :: !workers_ended && (uploaded[1 - a] & bit(n)) && !(blinders[0] & blinders[1])
#else
        :: !workers_ended && (uploaded[1 - a] & bit(n)) && !kept
#endif
#endif
        :: else -> uploaded[a] = uploaded[a] | bit(n)
        fi;
        a = 0; n = 0 }

    :: atomic {    /* That blinder's loss happens now. Its secret and its record go together. */
        lost == 1 -> lost = 2; answered[0] = 0;
        intact[0] = intact[0] & 14; intact[1] = intact[1] | 1 }

#ifdef PINS
    :: atomic {    /* End the pinned blinder's session, with no new secret to follow. */
        lost != 1 -> answered[0] = 0; intact[0] = intact[0] & 14; intact[1] = intact[1] & 14 }

    :: workers_ended = true
#endif

#ifdef NO_ONE_LOCK
    :: atomic { (intact[0] & 1) -> if :: checked = 7 :: checked = ALL fi }
#endif

#ifdef NO_JOINT_LOSS
    :: atomic { answered[0] = 0 }
#endif

    :: atomic {    /* Ask a blinder about a cohort, of which the server must have the tickets. */
        pick_attempt(a); pick_node(n);
        if :: cohort = 1 :: cohort = 3 :: cohort = 7 :: cohort = 11 :: cohort = 13 :: cohort = 14
           :: cohort = ALL fi;
        if
        :: (((intact[a] & bit(n)) || (n == 0 && checked == question(a, cohort))) && (cohort & ~uploaded[a]) == 0
#ifdef PINS
           && n == 0
#endif
#ifndef NO_MIN_COHORT
           && size(cohort) >= MIN_COHORT
#endif
#ifdef NO_ONE_ANSWER_A_ROUND
           && (answered[n] == 0 || answered[n] == question(a, cohort) || answered[n] / 16 != a)
#else
           && (answered[n] == 0 || answered[n] == question(a, cohort))
#endif
           ) ->
            answered[n] = question(a, cohort);
#ifdef PINS
            answers[question(a, cohort)] = blinders[a];    /* The others' answers are to be had. */
#else
            answers[question(a, cohort)] = answers[question(a, cohort)] | bit(n);
#endif
            if
            :: answers[question(a, cohort)] == blinders[a] ->
                assert(size(cohort) >= MIN_COHORT);
                /* Two sums with a member in common would give away the members that differ. */
                assert(opened == 0 || opened == cohort || !(opened & cohort));
                opened = cohort
            :: else
            fi
        :: else
        fi;
        a = 0; n = 0; cohort = 0 }
    od
}

#else

/* Under reveal="final" the server may read one of several aggregates. All pin node 0 as a blinder. */

#define MODELS 2
#define PINNED 1

byte closed[NODES];         /* the model that a node has closed the key over, or 0 */
byte closures[MODELS + 1];  /* what the server holds: by model, who has signed */
byte revealed;

active proctype server() {
    byte n, model, needed;
    select(needed : 1 .. NODES);    /* as many closures as the aggregate had blinders */
end:
    do
    :: atomic {
        select(n : 0 .. NODES - 1); select(model : 1 .. MODELS);
        if
#ifndef NO_ONE_CLOSURE
        :: closed[n] != 0 && closed[n] != model
#endif
        :: else ->
            if
            :: closed[n] = model; closures[model] = closures[model] | bit(n)    /* Close */
#ifdef NO_LASTING_CLOSURE
            :: closures[model] = closures[model] | bit(n)    /* Close, in a summing session */
#endif
            :: (size(closures[model]) >= needed                                 /* Disclose */
#ifndef NO_PINNED_CLOSURE
               && (closures[model] & PINNED)
#endif
               ) ->
                closed[n] = model;
                assert(revealed == 0 || revealed == model);
                revealed = model
            fi
        fi;
        n = 0; model = 0 }
    od
}

#endif
